"""Reads a program's state bit for bit, with no help from the library under test."""

import random
import sys
from collections import deque
from collections.abc import Mapping
from types import FunctionType, MethodType

import jax
import numpy as np
import torch


def snapshot(state):
    """A flat dict from each place in `state` to its exact value."""
    return dict(_places("state", state))


def differences(first, second):
    places = first | second
    return [p for p in places if p not in first or p not in second or first[p] != second[p]]


def assert_same(first, second, when="afterwards"):
    changed = differences(first, second)
    assert not changed, f"{when}, {len(changed)} places differ: {changed[:6]}"


def seed_global_generators(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def global_state():
    """The state of the process: its global RNGs and its settings."""
    on_gpu = torch.get_default_device().type == "cuda"
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if on_gpu else None,
        "numpy": np.random.get_state(),
        "python": repr(random.getstate()),
        "grad mode": torch.is_grad_enabled(),
        "default dtype": torch.get_default_dtype(),
        "x64": jax.config.jax_enable_x64,
        "numpy errors": np.geterr(),
    }


def _places(path, item):
    if isinstance(item, torch.Tensor):
        data = item.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8)
        yield path, (item.dtype, item.shape, item.requires_grad, data.clone().numpy().tobytes())
        if item.is_leaf:
            yield from _places(f"{path}.grad", item.grad)
    elif isinstance(item, jax.Ref):
        yield from _places(path, item[...])
    elif isinstance(item, jax.core.Tracer):
        yield path, "a leaked tracer"
    elif isinstance(item, jax.Array):
        is_key = jax.dtypes.issubdtype(item.dtype, jax.dtypes.prng_key)
        # A copy, since an array that NumPy still views cannot be donated.
        yield from _places(path, np.array(jax.random.key_data(item) if is_key else item))
    elif isinstance(item, np.ndarray):
        yield path, (item.dtype, item.shape, item.tobytes())
    elif (parts := _parts(item)) is None:
        yield path, repr(item)
    else:
        yield path, [str(name) for name in parts]
        for name, part in parts.items():
            yield from _places(f"{path}.{name}", part)


def _parts(item):
    nnx = sys.modules.get("flax.nnx")
    if isinstance(item, torch.nn.Module):
        public = {name: value for name, value in vars(item).items() if not name.startswith("_")}
        # The compiler's own bookkeeping, which any compilation fills in.
        public.pop("dynamo_ctx", None)
        own = [*item.named_parameters(recurse=False), *item.named_buffers(recurse=False)]
        hooks = len(item._forward_hooks) + len(item._forward_pre_hooks)
        return public | dict(own) | dict(item.named_children()) | {"hooks": hooks}
    if nnx and isinstance(item, nnx.Module | nnx.Optimizer | nnx.Rngs | nnx.Metric):
        return dict(enumerate(jax.tree.leaves(nnx.state(item))))
    if hasattr(item, "state_dict"):
        return item.state_dict()
    if isinstance(item, torch.Generator | np.random.RandomState):
        return {"state": item.get_state()}
    if isinstance(item, np.random.Generator):
        return item.bit_generator.state | {
            "spawned": item.bit_generator.seed_seq.n_children_spawned
        }
    if isinstance(item, random.Random):
        return {"state": repr(item.getstate())}
    if isinstance(item, FunctionType | MethodType | type):
        return {}
    attributes = {f"<{name}>": value for name, value in _attributes(item).items()}
    if isinstance(item, Mapping):
        return dict(item.items()) | attributes
    if isinstance(item, list | tuple | deque | set):
        return dict(enumerate(sorted(item) if isinstance(item, set) else item)) | attributes
    return attributes if hasattr(item, "__dict__") or hasattr(item, "__slots__") else None


def _attributes(item):
    slots = [name for name in getattr(item, "__slots__", ()) if hasattr(item, name)]
    return {name: getattr(item, name) for name in slots} | getattr(item, "__dict__", {})


def assert_harmless(case, diagnose):
    """`case` builds a function, its arguments and its state. Returns the report.

    One copy is diagnosed and another is not. Both then run twice, which also shows the harm that
    no snapshot can, such as a hook that stayed.
    """

    def run_twice(fn, args, state):
        seen = {}
        for call in ("first", "second"):
            seen |= snapshot({call: {"result": fn(*args), "own": state, "global": global_state()}})
        return seen

    seed_global_generators(0)
    expected = run_twice(*case())

    seed_global_generators(0)
    fn, args, state = case()
    before = snapshot([state, global_state()])
    report = diagnose(fn, *args)
    assert_same(before, snapshot([state, global_state()]), "after the diagnostic")
    assert_same(expected, run_twice(fn, args, state), "in the next two calls")
    return report
