"""The rules of promotion in JAX."""
