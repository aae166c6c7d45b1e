"""Trace what training would allocate: the workload, the transforms that `memplan` tries, and their assumptions."""
