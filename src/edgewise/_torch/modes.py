"""What the backend's modes share, and plain views of what they see."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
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


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors among an op's arguments or results."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def host(item: Any) -> NDArray[Any]:
    """As a NumPy array, with a float of fewer than 32 bits held in float32."""
    if not isinstance(item, Tensor):
        return np.asarray(item)
    dtype = torch.float32 if item.is_floating_point() and item.element_size() < 4 else item.dtype
    if item._is_zerotensor():
        return np.zeros(item.shape)
    # A copy, since memory that NumPy has seen can never be resized again.
    return item.detach().to_dense().to("cpu", dtype, copy=True).numpy(force=True)
