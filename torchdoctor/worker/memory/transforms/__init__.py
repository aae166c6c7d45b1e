"""The changes that `memplan` makes in a model."""
