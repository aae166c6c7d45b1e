"""What probes and watchers share. Each follows one thing, such as gradients or NaN, to where it comes from."""
