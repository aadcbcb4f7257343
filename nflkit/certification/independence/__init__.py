"""Checks for dependence between examples, which would invalidate a bound. `checks` has the entry points."""
