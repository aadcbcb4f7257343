"""A training step as a function of tensors, which CUDA graphs can replay."""
