"""Tracing and replay of an unmodified training step. See docs/architecture.md."""
