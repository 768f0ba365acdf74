"""find_divergence, free of any framework."""
