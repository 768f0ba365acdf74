"""The JAX backend."""

from edgewise._backends.jax import arrays, flow
from edgewise._backends.jax.backward import differentiate
from edgewise._backends.jax.derivatives import subject
from edgewise._backends.jax.float64 import run_in_float64
from edgewise._backends.jax.journal import JaxJournal as Journal
from edgewise._backends.jax.spans import JaxSpans as Spans
from edgewise._backends.jax.steps import JaxSentry as Sentry
from edgewise._backends.jax.tags import ArrayTags as Tags
from edgewise._backends.jax.variants import variants

name = "jax"

__all__ = [
    "Journal",
    "Sentry",
    "Spans",
    "Tags",
    "arrays",
    "differentiate",
    "flow",
    "name",
    "run_in_float64",
    "subject",
    "variants",
]
