"""Hold the simulator and `memplan` against a real device. `programs/` has the test cases, which run on their own."""
