"""Execution of a sweep's trials, and aggregation of their results."""
