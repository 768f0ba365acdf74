"""What the backend's dispatch modes share."""

import sys
from contextlib import AbstractContextManager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class EagerDispatchMode(TorchDispatchMode):
    """A mode to use inside `uncompiled`."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default imports torch.compile's machinery, which takes seconds.
        return False


def uncompiled() -> AbstractContextManager[object]:
    """Run compiled functions eagerly, so that modes see their ops and their caches stay as is."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    stance: AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
    return stance
