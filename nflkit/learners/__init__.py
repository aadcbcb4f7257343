"""Learners that fit a classifier to training data alone, for a certificate on held-out data."""
