"""Finds the lines that decide a derivative: custom rules, and calls that cut the graph."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from edgewise._backends.torch import compat
from edgewise._backends.torch.stream import CallObserver
from edgewise._core.location import Location, definition, is_users

_DETACHES = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


def rule_location(function: type, method: str) -> Location | None:
    rule = inspect.unwrap(getattr(function, method))
    registered = compat.registered_backward(inspect.getclosurevars(rule).nonlocals.get("info"))
    code = getattr(registered or rule, "__code__", None)
    is_own = code is not None and is_users(code.co_filename)
    return definition(code.co_filename, code.co_firstlineno) if code and is_own else None


class Detaches(CallObserver):
    """Lists the user's ``detach`` and ``.data``, and skips those of one line."""

    def __init__(self, skipped: Location | None = None) -> None:
        super().__init__()
        self.skipped = skipped
        self.found: list[Location] = []

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _DETACHES and args and args[0].requires_grad and torch.is_grad_enabled():
            caller = sys._getframe(2)
            if is_users(caller.f_code.co_filename):
                self.found.append(Location(caller.f_code.co_filename, caller.f_lineno))
                if self.found[-1] == self.skipped:
                    return args[0]
        return func(*args, **kwargs)
