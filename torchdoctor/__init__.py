"""Find the line at fault in a PyTorch model, with no GPU."""

__version__ = "0.1.0"
