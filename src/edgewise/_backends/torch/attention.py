"""Runs attention in float64 on a GPU, with the dropout mask that the fused kernel generates.

The fused kernels have no float64, so plain attention takes their place, and its dropout would use
another mask. A fused kernel never shows its mask, but it can be asked: with all scores equal, and
values that are rows of the identity matrix, its result is zero exactly where it dropped a weight.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from edgewise._backends.torch import compat, kernels
from edgewise._backends.torch.devices import is_gpu_initialized
from edgewise._backends.torch.generators import random_state, set_random_state, state_bytes


@contextmanager
def unfused() -> Iterator[None]:
    """Attention chooses its kernel before any op is seen, and fn may ask for a fused one."""
    if is_gpu_initialized():
        with sdpa_kernel(SDPBackend.MATH), compat.ignoring_attention_choices():
            yield
    else:
        yield


def dropped(values: Tensor, mask: Tensor, p: float, train: bool | None) -> Tensor:
    """What ``native_dropout`` returns with this mask, with its scale in the values' own dtype."""
    return values.clone() if train is False else values * mask / ((1 - p) or 1)


def scores_shape(query: Tensor, key: Tensor) -> torch.Size:
    return torch.Size([*query.shape[:-1], key.shape[-2]])


@dataclass(frozen=True)
class _FusedCall:
    func: Any
    # Its arguments other than tensors.
    options: kernels.Arguments
    # On the meta device, so that no activation is kept alive.
    query: Tensor
    key: Tensor
    value: Tensor

    def mask(self, device: torch.device) -> Tensor:
        """The kernel's dropout mask. The RNG state advances as in one call of the kernel."""
        query, key, value = (
            torch.zeros(x.shape, dtype=x.dtype, device=device)
            for x in (self.query, self.key, self.value)
        )
        mask = torch.empty(scores_shape(query, key), dtype=torch.bool, device=device)
        start, (length, width) = random_state(), value.shape[-2:]
        for first in range(0, length, width):
            set_random_state(start)
            value.zero_()[..., first:, :].diagonal(dim1=-2, dim2=-1).fill_(1)
            result = self.func(query=query, key=key, value=value, **self.options)[0]
            mask[..., first : first + width] = result[..., : length - first] != 0
        return mask

    def dropout(self, weights: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
        mask = self.mask(weights.device).view(weights.shape)
        return dropped(weights, mask, p, train), mask


class FusedDropout:
    """Knows each fused call with dropout by the RNG state that it started from."""

    def __init__(self) -> None:
        self._calls: dict[tuple[object, ...], _FusedCall] = {}

    def kernel_for(
        self,
        func: Callable[..., Any],
        schema: compat.Schema,
        args: Sequence[Any],
        kwargs: kernels.Arguments,
    ) -> Callable[..., Any]:
        """`func`, unless it is the dropout of a plain attention that an earlier run had fused."""
        if schema.name == "native_dropout" and self._calls and not args[0].is_cpu:
            call = self._calls.get(_key(args[0].device, args[0].numel()))
            return call.dropout if call else func
        is_fused = kernels.kernel_of(schema).is_fused_attention and "scaled_dot" in schema.name
        if is_fused and kernels.is_random(schema, args, kwargs) and not args[0].is_nested:
            self._remember(func, kernels.named(schema, args, kwargs))
        return func

    def _remember(self, func: Any, arguments: kernels.Arguments) -> None:
        query, key, value = (arguments.pop(name) for name in ("query", "key", "value"))
        # The mask does not depend on the bias, which could only hide some of it.
        options = {name: None if isinstance(x, Tensor) else x for name, x in arguments.items()}
        shapes = map(partial(torch.empty_like, device="meta"), (query, key, value))
        count = scores_shape(query, key).numel()
        self._calls[_key(query.device, count)] = _FusedCall(func, options, *shapes)


def _key(device: torch.device, count: int) -> tuple[object, ...]:
    return device, count, state_bytes(device)
