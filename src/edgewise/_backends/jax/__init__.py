"""The JAX backend."""

from edgewise._backends.jax import arrays, devices, flow
from edgewise._backends.jax.backward import differentiate
from edgewise._backends.jax.derivatives import subject
from edgewise._backends.jax.float64 import run_in_float64
from edgewise._backends.jax.journal import JaxJournal as Journal
from edgewise._backends.jax.spans import JaxSpans as Spans
from edgewise._backends.jax.steps import JaxSentry as Sentry
from edgewise._backends.jax.tags import ArrayTags as Tags
from edgewise._backends.jax.variants import variants

name = "jax"
# Its random numbers follow from their keys.
compiler_changes_draws = False

__all__ = [
    "Journal",
    "Sentry",
    "Spans",
    "Tags",
    "arrays",
    "compiler_changes_draws",
    "devices",
    "differentiate",
    "flow",
    "name",
    "run_in_float64",
    "subject",
    "variants",
]
