"""Labeled text datasets and their DataModule."""
