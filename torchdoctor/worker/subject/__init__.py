"""What every probe works on: a model, its inputs and their axes, how to put it back, and the training step."""
