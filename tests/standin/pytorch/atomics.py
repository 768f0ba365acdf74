"""Scatters whose terms arrive in any order, unless deterministic algorithms are asked for."""

import ctypes
import os
from contextlib import contextmanager

import torch

from tests.standin import native
from tests.standin.pytorch.kernels import aten, kernel, register


def order_of_arrival(count):
    if torch.are_deterministic_algorithms_enabled():
        return torch.arange(count, device="cpu")
    # From no generator whose state a diagnostic could restore.
    seed = ctypes.c_uint32.from_buffer_copy(os.urandom(4)).value
    return torch.randperm(count, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")


@contextmanager
def _asserting():
    try:
        yield
    except (IndexError, RuntimeError) as error:
        if "index out of range" not in str(error) and "out of bounds" not in str(error):
            raise
        native().standin_fail_assert()
        raise RuntimeError("CUDA error: device-side assert triggered") from None


@kernel("index_add", "index_add.out")
@_asserting()
def index_add(x, dim, index, source, alpha=1):
    if index.ndim and source.ndim and len(index) == source.shape[dim]:
        order = order_of_arrival(len(index))
        index, source = index[order], source.index_select(dim, order)
    return aten.index_add(x, dim, index, source, alpha=alpha)


@kernel("scatter_add", "scatter_add.out")
@_asserting()
def scatter_add(x, dim, index, source):
    if index.ndim and index.shape == source.shape:
        order = order_of_arrival(index.shape[dim])
        index, source = index.index_select(dim, order), source.index_select(dim, order)
    return aten.scatter_add(x, dim, index, source)


register("index_add_", lambda x, *args, **kwargs: aten.index_add.out(x, *args, **kwargs, out=x))
register("scatter_add_", lambda x, *args: aten.scatter_add.out(x, *args, out=x))
