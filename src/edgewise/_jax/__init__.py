"""The JAX backend."""

from edgewise._jax.derivatives import subject

__all__ = ["subject"]
