"""One file for each format, found by its name: `write(report, stream)`, and `write_plans` if it suits `memplan`."""
