"""Execution of recipes, and operations on the resulting runs."""
