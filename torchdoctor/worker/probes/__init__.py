"""One file for each experiment: a `Subject` in, observations out."""
