"""Sequences of known complexity, and their probabilities under language models."""
