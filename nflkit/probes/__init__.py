"""Studies that do not train a network."""
