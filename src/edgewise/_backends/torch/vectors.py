"""Converts between tensors and the flat vectors that check_grad works with."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from edgewise._backends.torch import compat
from edgewise._backends.torch.arrays import dtype_name
from edgewise._core.vectors import Leaf, Vector, lay_out, total_size


def tensor_like(
    tensor: Tensor, leaf: Leaf, vector: Vector, dtype: torch.dtype | None = None, copy: bool = True
) -> Tensor:
    """A leaf's part of `vector`, with the device, dtype and memory layout of `tensor`."""
    source, dtype = torch.from_numpy(leaf.view(vector)), dtype or tensor.dtype
    if tensor.is_contiguous() or compat.overlaps_itself(tensor):
        return source.to(tensor.device, dtype, copy=copy)
    layout = torch.empty_strided(leaf.shape, tensor.stride(), dtype=dtype, device=tensor.device)
    return layout.copy_(source)


def cotangent_for(result: Tensor, leaf: Leaf, cotangent: Vector, strided: bool) -> Tensor:
    source = torch.from_numpy(leaf.view(cotangent))
    if not strided or not leaf.shape:
        return source.to(result.device, result.dtype, copy=True)
    if len(leaf.shape) == 1:
        return result.detach().new_zeros(len(result), 2)[:, 0].copy_(source)
    backwards = tuple(reversed(range(len(leaf.shape))))
    return result.detach().new_empty(leaf.shape[::-1]).permute(backwards).copy_(source)


def to_vector(tensors: Sequence[Tensor], copy: bool = True) -> Vector:
    leaves = lay_out((None, "", t.shape, dtype_name(t.dtype)) for t in tensors)
    if not copy and len(tensors) == 1 and tensors[0].dtype == torch.float64:
        return np.ascontiguousarray(tensors[0].numpy(force=True)).reshape(-1)
    vector = np.empty(total_size(leaves))
    for tensor, leaf in zip(tensors, leaves, strict=True):
        torch.from_numpy(leaf.view(vector)).copy_(tensor.detach())
    return vector
