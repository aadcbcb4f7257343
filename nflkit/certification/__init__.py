"""Generalization bounds for compressed classifiers, and the certificates that state them."""
