"""Hold-out certificates: bounds for any trained model, from examples that it has not seen."""
