"""Tests many tensors for NaN and infinity, on all ranks, and waits for the device only once."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from edgewise._backends.torch import compat
from edgewise._backends.torch.ranks import sharded_among


def totals(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Numbers that are all finite only if all the tensors are. They can also overflow."""
    found: list[Tensor] = []
    fused, small = defaultdict(list), []
    for tensor in tensors:
        is_usual = (
            type(tensor) in _USUAL and tensor.layout is torch.strided and not tensor.is_nested
        )
        if is_usual and tensor.is_cpu and tensor.dtype is torch.float32:
            if tensor.numel() < _SMALL:
                small.append(tensor)
            else:
                found.append(tensor.sum())
            continue
        values = tensor if is_usual and not tensor.is_meta else compat.stored_values(tensor)
        if values is not None and values.numel():
            if values.is_complex() or values.element_size() == 1:
                values = values.abs() if values.is_complex() else values.float()
            if not values.is_cpu:
                fused[values.device, values.dtype].append(values)
            else:
                found += values.aminmax() if values.dtype is torch.float16 else [values.sum()]
    for group in fused.values():
        # The largest magnitude cannot overflow. On a CPU it takes eight times as long as a sum.
        found += compat.norms(group, math.inf)
    return [*found, *(compat.norms(small, 2) if small else ())]


_USUAL = (Tensor, torch.nn.Parameter)
# Below this many elements, a call from Python takes longer than the arithmetic.
_SMALL = 2**15


class Reader:
    """`group` is the process group whose ranks must agree, if there is one."""

    def __init__(self, device: torch.device, group: Any = None) -> None:
        self._device, self.group = device, group

    @classmethod
    def of(cls, modules: Sequence[torch.nn.Module], weights: Sequence[Tensor]) -> "Reader":
        device = weights[0].device if weights else torch.device("cpu")
        if not torch.distributed.is_available() or not torch.distributed.is_initialized():
            return cls(device)
        if replicated := [x for x in modules if isinstance(x, DistributedDataParallel)]:
            # A rank that has joined would not answer.
            is_uneven = any(map(compat.is_joining, replicated))
            return cls(device, None if is_uneven else replicated[0].process_group)
        return cls(device, torch.distributed.group.WORLD if sharded_among(modules) else None)

    def read(self, tensors: Sequence[Tensor], others: Sequence[Tensor] = ()) -> list[float]:
        """First whether a tensor on any rank may not be finite, and then the values of `others`."""
        by_device = defaultdict(list)
        for total in totals(tensors):
            by_device[total.device].append(total)
        flag = torch.zeros((), dtype=torch.float32, device=self._device)
        for group in by_device.values():
            flag += torch.stack(group).isfinite().all().logical_not().to(flag.device)
        if self.group is not None:
            torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MAX, self.group)
        return torch.stack([flag, *(x.reshape(()).to(flag) for x in others)]).tolist()

    def highest(self, number: int) -> int:
        if self.group is None:
            return number
        shared = torch.tensor(int(number), device=self._device)
        torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX, self.group)
        return int(shared)

    def of_all_ranks(self, item: Any) -> dict[int, Any]:
        if self.group is None:
            return {}
        pairs: list[Any] = [None] * self.group.size()
        torch.distributed.all_gather_object(pairs, (torch.distributed.get_rank(), item), self.group)
        return dict(pairs)
