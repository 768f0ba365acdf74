"""Reads the state of a training run without edgewise, so that it can be compared bit for bit."""

from collections.abc import Mapping
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.distributed.tensor import DTensor


def torch_state(model, *others):
    """`others` have a `state_dict`. The model's is avoided, since reading it makes FSDP reshard."""
    return {
        "parameters": {n: (p, p.grad, p.requires_grad) for n, p in model.named_parameters()},
        "buffers": dict(model.named_buffers()),
        "modes": {name: module.training for name, module in model.named_modules()},
        "others": [other.state_dict() for other in others],
        "generator": torch.get_rng_state(),
    }


def _leaves(tree, path=""):
    if isinstance(tree, Mapping | list | tuple):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(branch, f"{path}/{key}")
    else:
        for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is None):
            yield path + jax.tree_util.keystr(keys), leaf


def _in_numpy(leaf):
    if isinstance(leaf, DTensor):
        leaf = leaf.to_local()
    if isinstance(leaf, torch.Tensor):
        return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    # A view of the array itself could keep it from being donated.
    return np.asarray(leaf.copy())


def _is_array(leaf):
    return isinstance(leaf, torch.Tensor | jax.Array | np.ndarray)


def bits(tree):
    return {
        path: (type(leaf), leaf.dtype, leaf.shape, _in_numpy(leaf).tobytes())
        if _is_array(leaf)
        else repr(leaf)
        for path, leaf in _leaves(tree)
    }


def has_nan(tree):
    return any(np.isnan(_in_numpy(leaf)).any() for _, leaf in _leaves(tree) if _is_array(leaf))


def differences(first, second):
    """The paths at which two results of `bits` differ."""
    return [path for path in first | second if first.get(path) != second.get(path)]


def assert_same_bits(first, second):
    changed = differences(first, second)
    assert not changed, f"{len(changed)} differ, such as {changed[:5]}"


@contextmanager
def left_as_it_was(read_state):
    before = bits(read_state())
    yield
    assert_same_bits(before, bits(read_state()))


def untouched(model):
    return left_as_it_was(lambda: torch_state(model))
