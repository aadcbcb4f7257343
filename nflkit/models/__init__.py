"""Network architectures, their construction by name, and model serialization."""
