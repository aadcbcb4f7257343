"""Compression of a model's weights to a message, in a random subspace or as a sparse head, and decoding."""
