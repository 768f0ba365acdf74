"""Tags by the memory that they lie in, so that views and in-place ops need no rules."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from torch import Tensor

from edgewise._backends.torch import compat
from edgewise._core.ops import Tag


class StorageTags:
    def __init__(self) -> None:
        # One tag for a whole storage, or one for each element of it.
        self._tags: weakref.WeakKeyDictionary[Any, Tag | None] = weakref.WeakKeyDictionary()

    def get(self, array: Tensor, first: Callable[[Any], Tag | None]) -> Tag | None:
        if (tensor := compat.stored_values(array)) is None:
            return None
        storage = tensor.untyped_storage()
        if storage not in self._tags:
            whole = compat.base_of(tensor)
            self.set(whole, first(whole))
        tag = self._tags.get(storage)
        return tag if tag is None or isinstance(tag, int) else _view(tag, tensor).copy()

    def set(self, array: Tensor, tag: Tag | None) -> None:
        if (tensor := compat.stored_values(array)) is None:
            return
        storage = tensor.untyped_storage()
        old, size = self._tags.get(storage), storage.nbytes() // tensor.element_size()
        is_uniform = tag is None or isinstance(tag, int)
        if is_uniform and (old is None or tensor.numel() >= size):
            self._tags[storage] = tag
        elif tag is not None and not (is_uniform and isinstance(old, int) and old == tag):
            if old is None or isinstance(old, int):
                old = self._tags[storage] = np.full(size, old or 0, np.int32)
            _view(old, tensor)[...] = tag


def _view(tags: NDArray[np.int32], tensor: Tensor) -> NDArray[np.int32]:
    """The tags of a storage, laid out as `tensor` is."""
    strides = [stride * tags.itemsize for stride in tensor.stride()]
    last = tensor.storage_offset() + sum(
        (n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if last >= len(tags) or not tensor.numel():
        # The memory is read as another dtype than it was written as.
        return np.full(tensor.shape, tags.max(), np.int32)
    return as_strided(tags[tensor.storage_offset() :], tuple(tensor.shape), strides)
