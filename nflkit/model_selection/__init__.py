"""Model selection, its guarantees, and no-free-lunch computations."""
