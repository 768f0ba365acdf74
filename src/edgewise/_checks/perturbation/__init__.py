"""find_perturbation, free of any framework."""
