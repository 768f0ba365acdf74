"""find_nonfinite, free of any framework."""
