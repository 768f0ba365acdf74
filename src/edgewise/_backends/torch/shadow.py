"""Runs PyTorch code in wider arithmetic than it asks for."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgewise._backends.torch.arrays import tensors_in
from edgewise._backends.torch.modes import EagerDispatchMode
from edgewise._backends.torch.world import Draw
from edgewise._core.backend import PRECISIONS, Precision

aten = torch.ops.aten

# Their draws depend on the dtype of their first tensor, and have its shape.
_SAMPLERS = {
    aten.bernoulli_,
    aten.cauchy_,
    aten.exponential_,
    aten.geometric_,
    aten.log_normal_,
    aten.normal,
    aten.normal_,
    aten.rand_like,
    aten.randint_like,
    aten.randn_like,
    aten.random_,
    aten.uniform_,
}


@cache
def wider_dtypes(precision: Precision) -> dict[torch.dtype, torch.dtype]:
    """What each dtype that is narrower than `precision` becomes."""
    real = getattr(torch, precision.name)
    return {
        getattr(torch, name): real.to_complex() if name.startswith("complex") else real
        for name, own in PRECISIONS.items()
        if own.eps > precision.eps
    }


class Widen(EagerDispatchMode):
    """Widens every narrow operand, result and requested dtype, and keeps the random draws."""

    def __init__(
        self, precision: Precision, draws: dict[Draw, torch.dtype], rounds_scalars: bool
    ) -> None:
        super().__init__()
        self.wider = wider_dtypes(precision)
        self.draws = draws
        self.rounds_scalars = rounds_scalars

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_random, has_operands, aliases = _traits(func)
        if is_random:
            if (result := self._draw(func, args, kwargs)) is not None:
                return result
        elif has_operands and func is not aten.view.dtype:
            # A view or an in-place op must get the very tensor that it was called on.
            args = (*args[:aliases], *map(self._operand, args[aliases:]))
            kwargs = {k: v if k == "out" else self._operand(v) for k, v in kwargs.items()}
        result = func(*args, **kwargs)
        return result if aliases else self._result(result)

    def _draw(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        like = next(tensors_in(args), None)
        dtype = None if like is None else self.draws.get((func, like.shape))
        if like is None or dtype not in self.wider:
            return None
        if func.overloadpacket is aten.native_dropout:
            scale, mask = func(torch.ones_like(like, dtype=dtype), *args[1:], **kwargs)
            return like * scale, mask
        if func.overloadpacket not in _SAMPLERS:
            return None
        if "dtype" in kwargs:
            kwargs = {**kwargs, "dtype": dtype}
        drawn = func(*(a.to(dtype) if isinstance(a, Tensor) else a for a in args), **kwargs)
        return like.copy_(drawn) if _traits(func)[2] else drawn.to(self.wider[dtype])

    def _operand(self, value: Any) -> Any:
        if type(value) is float:
            # As float32 code does, so that clamp(x, 0.1) has its corner at the same x.
            in_range = self.rounds_scalars and 1e-37 < abs(value) < 1e38
            return float(np.float32(value)) if in_range else value
        if isinstance(value, torch.dtype):
            return self.wider.get(value, value)
        return self._result(value)

    def _result(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            wide = self.wider.get(value.dtype)
            return value if wide is None else value.to(wide)
        if type(value) in (list, tuple):
            return type(value)(map(self._result, value))
        return value


@cache
def _traits(func: Any) -> tuple[bool, bool, bool]:
    """Whether an op is random, takes tensors, and returns or edits its first argument."""
    if not hasattr(func, "_schema"):
        return False, True, False
    arguments = func._schema.arguments
    # lift_fresh introduces a tensor made from Python data; nothing else holds that yet.
    aliases = bool(arguments and arguments[0].alias_info) and func is not aten.lift_fresh.default
    has_operands = any("Tensor" in str(argument.type) for argument in arguments)
    return torch.Tag.nondeterministic_seeded in func.tags, has_operands, aliases
