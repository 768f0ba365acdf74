"""Finds the lines that decide a derivative: custom rules, and calls that cut the graph."""

import inspect
import sys
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from edgewise._backends.torch import compat
from edgewise._backends.torch.stream import CallObserver
from edgewise._checks.grad.interfaces import Mode
from edgewise._core.location import Location, definition, is_users, live_frames

_DETACHES = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


def rule_location(function: Any, mode: Mode) -> Location | None:
    if mode == "forward":
        rule = function.jvp
    elif function.vjp is not torch.autograd.Function.vjp:
        rule = function.vjp
    else:
        rule = compat.registered_backward(function) or function.backward
    while isinstance(rule := inspect.unwrap(rule), partial):
        rule = rule.func
    code = getattr(rule if inspect.isroutine(rule) else type(rule).__call__, "__code__", None)
    is_own = code is not None and is_users(code.co_filename)
    return definition(code.co_filename, code.co_firstlineno) if code and is_own else None


class Detaches(CallObserver):
    """Lists the user's ``detach``, ``.data`` and ``no_grad``, and skips those of one line."""

    def __init__(self, skipped: Location | None = None) -> None:
        super().__init__()
        self.skipped = skipped
        self.found: list[Location] = []

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _DETACHES and args and args[0].requires_grad:
            if self._is_skipped(sys._getframe(2)):
                return args[0]
        elif func is compat.SET_GRAD_MODE and not args[0]:
            # no_grad may be a block or a decorator.
            callers = (f for f in live_frames() if is_users(f.f_code.co_filename))
            if self._is_skipped(next(callers, sys._getframe())):
                return None
        return func(*args, **kwargs)

    def _is_skipped(self, caller: FrameType) -> bool:
        if not torch.is_grad_enabled() or not is_users(caller.f_code.co_filename):
            return False
        self.found.append(Location(caller.f_code.co_filename, caller.f_lineno))
        return self.found[-1] == self.skipped
