"""The dispatch mode that keeps a label on each NaN and infinity, by the memory that it lies in."""

import weakref
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor
from torch.utils._pytree import tree_flatten

from edgewise._backends.torch.arrays import dtype_of, host, is_finite, is_floating, tensors_in
from edgewise._backends.torch.modes import EagerDispatchMode
from edgewise._backends.torch.walk import Sites
from edgewise._backends.torch.world import short_path
from edgewise._checks.nonfinite.tracker import (
    BORN_HERE,
    Array,
    Labels,
    Mask,
    Step,
    Tracker,
    is_same_array,
)
from edgewise._core.call import Call
from edgewise._core.stack import live_frames

# Elementwise, but each element comes from one operand only.
_SELECTIONS = ("where", "masked_fill", "copy", "fill")
_UNINITIALIZED = (
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "resize",
)


class Follower(EagerDispatchMode):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self.tracker, self.sites = Tracker(), Sites(call)
        # One label for a whole storage, or one for each element of it. None if it is finite.
        self._labels: weakref.WeakKeyDictionary[Any, Labels | None] = weakref.WeakKeyDictionary()
        # Of the last value that was read into Python, which may come back as a number.
        self._read_out: Labels | None = None
        self._inputs: list[tuple[Any, tuple[int | None, str]]] = [
            (place.item, (place.argnum, short_path(place.path)))
            for place in call.reached
            if isinstance(place.item, Tensor | np.ndarray)
        ]
        self._inputs += [
            (arg, (i, "")) for i, arg in enumerate(call.args) if isinstance(arg, float)
        ]

    def labels_of_result(self, item: Any) -> Labels:
        labels = self._labels_of(item) if isinstance(item, Tensor) else self._read_out
        return BORN_HERE if labels is None else labels

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, traits = kwargs or {}, _traits(func)
        self.sites.note_forward()
        if traits.is_view and traits.name != "lift_fresh":
            self._labels_of(args[0])
            return func(*args, **kwargs)
        flat, tree = tree_flatten((args, kwargs))
        floats = [
            i
            for i, v in enumerate(flat)
            if is_floating(v) or (traits.is_pointwise and _is_whole(v))
        ]
        labels = [self._labels_of(flat[i], traits.name) for i in floats]
        named = dict(zip(traits.parameters, args, strict=False)) | kwargs
        written = list(tensors_in([named.get(name) for name in traits.written]))
        before = (
            [v.clone() if any(v is t for t in written) else v for v in flat] if written else flat
        )
        result = func(*args, **kwargs)

        outputs = _outputs(result, written)
        if traits.name == "local_scalar_dense" and not is_finite(result):
            self._read_out = _one(labels[0])
        if traits.name == "ones_like" and _is_seeding_backward():
            self.tracker.note_loss(labels[0])
        if traits.name in _UNINITIALIZED or all(map(is_finite, outputs)):
            for output in outputs:
                self._store(output, None)
            return result

        def rerun(masks: dict[int, Mask]) -> list[Array]:
            again = [v.clone() if isinstance(v, Tensor) else v for v in before]
            for position, mask in masks.items():
                again[floats[position]] = _made_finite(again[floats[position]], mask)
            new_args, new_kwargs = tree.unflatten(again)
            named = dict(zip(traits.parameters, new_args, strict=False)) | new_kwargs
            targets = list(tensors_in([named.get(name) for name in traits.written]))
            return list(map(host, _outputs(func(*new_args, **new_kwargs), targets)))

        step = Step(
            partial(self.sites.here, traits.name),
            torch._C._current_autograd_node() is not None,
            traits.is_pointwise,
            [partial(host, before[i]) for i in floats],
            labels,
            [None if is_finite(output) else host(output) for output in outputs],
            list(map(dtype_of, outputs)),
            rerun if traits.can_rerun else None,
        )
        for output, found in zip(outputs, self.tracker.follow(step), strict=True):
            self._store(output, found)
        return result

    def _labels_of(self, value: Any, op: str = "") -> Labels | None:
        if not isinstance(value, Tensor):
            return None if is_finite(value) else self._of_constant(np.asarray(value), "float64", op)
        if not is_floating(value) or not _has_memory(value):
            return None
        storage = value.untyped_storage()
        if storage not in self._labels:
            self._labels[storage] = None
            whole = value if value._base is None else value._base
            if not is_finite(whole):
                self._store(whole, self._of_constant(host(whole), dtype_of(whole), op))
        labels = self._labels[storage]
        return labels if labels is None or isinstance(labels, int) else _view(labels, value).copy()

    def _of_constant(self, values: Array, dtype: str, op: str) -> Labels:
        for item, place in self._inputs:
            is_alike = is_floating(item) and np.shape(item) == values.shape
            if is_alike and is_same_array(host(item), values):
                return self.tracker.given(values, dtype, place)
        if not values.ndim and self._read_out is not None and op != "lift_fresh":
            return self._read_out
        if values.ndim and op != "lift_fresh":
            return self.tracker.given(values, dtype, (None, "a captured tensor"))
        is_backward = torch._C._current_autograd_node() is not None
        return self.tracker.written(values, dtype, self.sites.here(op), is_backward)

    def _store(self, tensor: Tensor, labels: Labels | None) -> None:
        if not _has_memory(tensor):
            return
        storage = tensor.untyped_storage()
        old, size = self._labels.get(storage), storage.nbytes() // tensor.element_size()
        is_whole = old is None or tensor.numel() >= size
        if is_whole and (labels is None or isinstance(labels, int)):
            self._labels[storage] = labels
            return
        if labels is None or (isinstance(labels, int) and isinstance(old, int) and old == labels):
            return
        if old is None or isinstance(old, int):
            old = self._labels[storage] = np.full(size, old or BORN_HERE, np.int32)
        _view(old, tensor)[...] = labels


class _Traits(NamedTuple):
    name: str
    parameters: list[str]
    written: list[str]
    is_view: bool
    is_pointwise: bool
    can_rerun: bool


@cache
def _traits(func: Any) -> _Traits:
    if not hasattr(func, "_schema"):
        return _Traits(func.name(), [], [], False, False, False)
    name, arguments = func.overloadpacket.__name__.strip("_"), func._schema.arguments
    written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    if "batch_norm" in name and "backward" not in name:
        # Its schema does not say so.
        written = ["running_mean", "running_var"]
    is_pointwise = (
        torch.Tag.pointwise in func.tags and name not in _SELECTIONS
    ) or name == "to_copy"
    # Made-up operands would give a factorization new NaNs, and a new draw would shift later ones.
    is_fragile = "linalg" in name or "cholesky" in name or func.namespace != "aten"
    can_rerun = not is_fragile and torch.Tag.nondeterministic_seeded not in func.tags
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    return _Traits(name, [a.name for a in arguments], written, is_view, is_pointwise, can_rerun)


def _is_seeding_backward() -> bool:
    """backward() starts by making ones like its loss."""
    return any(frame.f_code.co_name == "_make_grads" for frame in live_frames())


def _outputs(result: Any, written: Sequence[Tensor]) -> list[Tensor]:
    unique = {id(tensor): tensor for tensor in (*tensors_in(result), *written)}
    return [tensor for tensor in unique.values() if is_floating(tensor)]


def _one(labels: Labels | None) -> int | None:
    return None if labels is None else int(np.min(labels))


def _made_finite(value: Any, mask: Mask) -> Any:
    if not isinstance(value, Tensor):
        return 0.5 if mask else value
    return value.masked_fill(torch.as_tensor(np.array(mask), device=value.device), 0.5)


def _view(labels: Array, tensor: Tensor) -> Array:
    """The labels of a storage, laid out as `tensor` is."""
    strides = [stride * labels.itemsize for stride in tensor.stride()]
    last = tensor.storage_offset() + sum(
        (n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if last >= len(labels) or not tensor.numel():
        # The memory is read as another dtype than it was written as.
        return np.full(tensor.shape, labels.max(), np.int32)
    return as_strided(labels[tensor.storage_offset() :], tuple(tensor.shape), strides)


def _is_whole(value: Any) -> bool:
    """An integer operand is never to blame, but is worth showing, as a count of zero is."""
    return type(value) is int or (isinstance(value, Tensor) and value.dtype != torch.bool)


def _has_memory(tensor: Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_nested or tensor._is_zerotensor()
    return torch._C._has_storage(tensor) and not is_special
