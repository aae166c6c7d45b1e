"""Guess what nothing states. Names may help here, and nowhere else."""
