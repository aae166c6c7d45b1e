"""From a target to a `Subject`: the model, how to rebuild it, its inputs, and where each value came from."""
