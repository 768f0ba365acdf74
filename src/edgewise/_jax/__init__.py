"""The JAX backend."""

from edgewise._jax.derivatives import subject
from edgewise._jax.nonfinite import follow_nonfinite, run_plainly
from edgewise._jax.perturbation import variants
from edgewise._jax.promotions import conversions

__all__ = ["conversions", "follow_nonfinite", "run_plainly", "subject", "variants"]
