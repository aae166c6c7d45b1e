"""Observers that `check`'s probes and `run` share. Each watches one thing, and turns it into observations."""
