"""Ops that have no float64 kernel, written with ops that have one."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from edgewise._backends.torch.ops import Op


def equivalent_of(op: Op) -> Callable[..., Any]:
    """What to call in the op's place. For most ops, that is their own kernel."""
    is_grouped = op.name == "grouped_mm" and op.schema.namespace == "aten"
    return _grouped_mm if is_grouped else op.func


def _grouped_mm(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The product of a mixture of experts. PyTorch itself refuses a bias or another dtype."""
    if offs is None:
        return left @ right
    groups = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if left.ndim == right.ndim:
        return torch.stack([left[:, group] @ right[group] for group in groups])
    result = left.new_zeros(left.shape[-2], right.shape[-1])
    for expert, group in enumerate(groups):
        if left.ndim == 2:
            result[group] = left[group] @ right[expert]
        else:
            result[:, group] = left[expert] @ right[:, group]
    return result
