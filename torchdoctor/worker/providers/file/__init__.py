"""Run as little of the user's file as gives its model, and the inputs of its own call."""
