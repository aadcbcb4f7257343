"""General utilities: validation, file I/O, logging, random number generation and module state."""
