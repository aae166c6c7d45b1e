"""Frozen, typed, picklable data: all that crosses between the command's process and its workers.

`job`, `evidence` and `report` hold the envelopes. The other modules hold observations: what a worker saw, unjudged.
"""
