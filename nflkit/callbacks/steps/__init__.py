"""The adapters between Lightning's training loop and the tracer or a captured step."""
