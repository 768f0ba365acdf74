"""Saves a tensor by copying it at once, for a run in which no op stream announces a write."""

from collections.abc import Callable

import torch
from torch import Tensor

from edgewise._backends.torch import compat
from edgewise._backends.torch.memory import SavedTensor

_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class CopiedTensor:
    """It copies only the tensor's own elements, since the storage of a batch may be a dataset."""

    def __init__(self, tensor: Tensor, require_room: Callable[[int], None]) -> None:
        self._elements = self._values = None
        with compat.unobserved():
            self.saved = SavedTensor(tensor)
            # These need saving in turn. A wrapper, such as a DTensor, has its numbers in others.
            self.further = [self.saved.grad, *compat.inner_tensors(tensor)]
            if compat.storage_id(tensor):
                self._elements = _distinct_elements(tensor.data)
                require_room(self._elements.nbytes)
                self._values = self._elements.to("cpu", copy=True)

    def has_changed(self) -> bool:
        saved = self.saved
        with compat.unobserved():
            has_other_gradient = saved.has_grad and saved.tensor.grad is not saved.grad
            return saved.is_rebound or has_other_gradient or self._was_written()

    def restore(self) -> None:
        with compat.unobserved():
            # Memory that was only read may be mapped read-only.
            if self._elements is not None and self._values is not None and self._was_written():
                with torch.inference_mode(self._elements.is_inference()):
                    self._elements.copy_(self._values)
            self.saved.restore()

    def _was_written(self) -> bool:
        if self._elements is None or self._values is None:
            return False
        return not torch.equal(_bits_of(self._elements.cpu()), _bits_of(self._values))


def _distinct_elements(tensor: Tensor) -> Tensor:
    """A view that can be written to, which an expanded or a nested tensor cannot."""
    if tensor.is_nested:
        return tensor.values()
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def _bits_of(tensor: Tensor) -> Tensor:
    """As integers, a NaN equals itself, and 0.0 differs from -0.0."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point():
        return tensor
    return tensor.resolve_neg().view(_INTEGERS_BY_SIZE[tensor.element_size()])
