"""Sparse linear head with integer weights: its codec, and the search that minimizes its bound."""
