"""The JAX backend."""

from edgewise._backends.jax.derivatives import subject
from edgewise._backends.jax.nonfinite import follow_nonfinite, run_plainly
from edgewise._backends.jax.perturbation import variants
from edgewise._backends.jax.promotions import conversions

__all__ = ["conversions", "follow_nonfinite", "run_plainly", "subject", "variants"]
