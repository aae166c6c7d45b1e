"""Try the edits that rules propose, keep those that a second diagnosis verifies, and write them."""
