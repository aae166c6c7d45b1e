"""Everything that imports torch or runs the user's code. It gathers evidence and judges none of it."""
