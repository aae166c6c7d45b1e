"""Tensors without data, so that a model of any size can be built and run, and the log of what it would allocate."""
