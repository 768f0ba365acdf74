"""How find_perturbation compiles a call with and without its prints in JAX."""
