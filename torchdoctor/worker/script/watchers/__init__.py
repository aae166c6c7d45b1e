"""One file for each thing that `run` looks for in a loop. Each turns the loop's events into observations."""
