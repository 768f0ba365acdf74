"""Stops a plain step on its way: around a backward pass, and before an optimizer writes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from edgewise._backends.torch import compat
from edgewise._backends.torch.arrays import tensors_in


class Listener(Protocol):
    def before_backward(self, outputs: list[Tensor]) -> None:
        """Only for ``backward``, which adds to the gradients of the weights."""

    def after_backward(self, outputs: list[Tensor], returned: list[Tensor] | None) -> None:
        """`returned` has the results of ``autograd.grad``, and is None for ``backward``."""

    def before_update(self, optimizer: Any) -> None: ...

    def meet_freed_graph(self, outputs: list[Tensor]) -> None:
        """A backward pass has failed, since an earlier one used up its graph."""


class _Current(threading.local):
    listener: Listener | None = None


_current = _Current()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    outer, _current.listener = _current.listener, listener
    try:
        # An optimizer may step within the backward pass, which a GPU runs on a thread of its own.
        with torch.autograd.set_multithreading_enabled(False), _HOOKS:
            yield
    finally:
        _current.listener = outer


def _backward(engine: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    # A reentrant checkpoint starts a pass within a pass.
    listener = _current.listener if compat.current_node() is None else None
    if listener is not None and kwargs.get("accumulate_grad"):
        listener.before_backward(list(tensors_in(outputs)))
    try:
        returned = engine(outputs, *args, **kwargs)
    except RuntimeError as error:
        if _current.listener is not None and "through the graph a second time" in str(error):
            _current.listener.meet_freed_graph(list(tensors_in(outputs)))
        raise
    if listener is not None:
        gradients = None if kwargs.get("accumulate_grad") else list(tensors_in(returned))
        listener.after_backward(list(tensors_in(outputs)), gradients)
    return returned


@compat.never_traced
def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (listener := _current.listener) is None:
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        listener.before_update(optimizer)
        return None
    is_first = True

    def gated() -> Any:
        nonlocal is_first
        loss = closure()
        # L-BFGS calls it again with weights that it has moved, and may back out of a bad move.
        if is_first:
            is_first = False
            _before_step(optimizer, (), {})
        return loss

    if "closure" in kwargs:
        return args, kwargs | {"closure": gated}
    return (args[0], gated, *args[2:]), kwargs


_HOOKS = compat.SharedHooks(_backward, _before_step)
