"""Trace what training would allocate: the default loop, the changes that `memplan` tries, and their assumptions."""
