"""Recipes, their overrides, and the instantiation of objects from a `class_path`."""
