"""How find_divergence edits operands and compiles part of a call in JAX."""
