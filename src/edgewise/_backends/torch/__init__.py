"""The PyTorch backend."""

from edgewise._backends.torch import arrays, devices, flow
from edgewise._backends.torch.copying import CopiedTensor
from edgewise._backends.torch.float64 import run_in_float64
from edgewise._backends.torch.journal import TorchJournal as Journal
from edgewise._backends.torch.running import run
from edgewise._backends.torch.tags import StorageTags as Tags

name = "torch"
compiler_changes_draws = True

__all__ = [
    "CopiedTensor",
    "Journal",
    "Tags",
    "arrays",
    "compiler_changes_draws",
    "devices",
    "flow",
    "name",
    "run",
    "run_in_float64",
]
