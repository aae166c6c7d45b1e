"""Start, limit, time out and reap workers, and gather what they send."""
