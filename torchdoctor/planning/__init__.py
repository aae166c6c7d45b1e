"""What fits: cards, and the GPUs of this machine."""
