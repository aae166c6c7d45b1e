"""Each source of a `Subject`: flags, the file's own call, a live model, a running script, or a guess."""
