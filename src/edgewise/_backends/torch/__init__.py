"""The PyTorch backend."""

from edgewise._backends.torch import arrays, devices, flow
from edgewise._backends.torch.backward import differentiate
from edgewise._backends.torch.derivatives import subject
from edgewise._backends.torch.float64 import run_in_float64
from edgewise._backends.torch.journal import TorchJournal as Journal
from edgewise._backends.torch.spans import TorchSpans as Spans
from edgewise._backends.torch.steps import TorchSentry as Sentry
from edgewise._backends.torch.tags import StorageTags as Tags
from edgewise._backends.torch.variants import TorchVariants as variants

name = "torch"
compiler_changes_draws = True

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
