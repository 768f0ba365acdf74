"""Finds the lines that decide a derivative: custom rules, and calls that cut the graph."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from edgewise._core.location import Location, definition, is_users

_DETACHES = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


def graph_nodes(outputs: Sequence[Tensor], stop_at: Sequence[Tensor] = ()) -> Iterator[Any]:
    seen = {None, *(tensor.grad_fn for tensor in stop_at)}
    stack: list[Any] = [output.grad_fn for output in outputs]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            yield node
            stack += [parent for parent, _ in node.next_functions]


def graph_leaves(outputs: Sequence[Tensor], stop_at: Sequence[Tensor] = ()) -> list[Tensor]:
    return [node.variable for node in graph_nodes(outputs, stop_at) if hasattr(node, "variable")]


def custom_functions(outputs: Sequence[Tensor]) -> list[type]:
    """Each ``autograd.Function`` in the graph of `outputs`."""
    nodes = graph_nodes(outputs)
    return list(dict.fromkeys(n._forward_cls for n in nodes if hasattr(n, "_forward_cls")))


def rule_location(function: type, method: str) -> Location | None:
    rule = inspect.unwrap(getattr(function, method))
    # torch.library generates a Function around the backward that was registered.
    registered = inspect.getclosurevars(rule).nonlocals.get("info")
    code = getattr(getattr(registered, "_backward_fn", rule), "__code__", None)
    is_own = code is not None and is_users(code.co_filename)
    return definition(code.co_filename, code.co_firstlineno) if code and is_own else None


class Detaches(TorchFunctionMode):
    """Lists the user's ``detach`` and ``.data``, and skips those of one line."""

    def __init__(self, skipped: Location | None = None) -> None:
        super().__init__()
        self.skipped = skipped
        self.found: list[Location] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _DETACHES and args and args[0].requires_grad and torch.is_grad_enabled():
            caller = sys._getframe(1)
            if is_users(caller.f_code.co_filename):
                self.found.append(Location(caller.f_code.co_filename, caller.f_lineno))
                if self.found[-1] == self.skipped:
                    return args[0]
        return func(*args, **(kwargs or {}))
