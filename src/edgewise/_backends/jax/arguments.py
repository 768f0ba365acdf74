"""Turns a call into a function of arrays."""

import inspect
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, keystr

from edgewise._core.backend import PRECISIONS, Precision, Unchecked
from edgewise._core.call import Call, place_name
from edgewise._core.state import reachable


class Arguments:
    """The leaves of a call's arguments, and of fn if that is a model."""

    def __init__(self, call: Call) -> None:
        self.call, fn = call, call.fn
        # A bound method is no pytree, but the model that it belongs to may be.
        self._method = fn.__func__ if inspect.ismethod(fn) else None
        owner = fn.__self__ if inspect.ismethod(fn) else fn
        found, self._tree = jax.tree.flatten_with_path((call.args, call.kwargs, owner))
        self.keys = [keys for keys, _ in found]
        self.leaves = [leaf for _, leaf in found]
        if any(isinstance(leaf, jax.core.Tracer) for leaf in self.leaves):
            raise TypeError("expected concrete arrays, got a tracer: call this outside of jit")
        self.arrays = {i: x for i, x in enumerate(self.leaves) if isinstance(x, jax.Array)}
        self._snapshot = call.snapshot(_is_model)

    def place(self, position: int) -> tuple[int | None, str]:
        return _place(self.keys[position])

    def differentiated(self) -> list[int]:
        inexact = {i: self.place(i)[0] for i, array in self.arrays.items() if is_inexact(array)}
        chosen = {i: argnum for i, argnum in inexact.items() if self.call.selects(argnum)}
        self.call.require_inputs(list(chosen.values()), "a floating-point JAX array")
        return list(chosen)

    def copies(self) -> dict[int, jax.Array]:
        """New buffers, which fn may donate."""
        copied: dict[int, jax.Array] = jax.device_put(self.arrays, may_alias=False)
        return copied

    def invoke(self, arrays: dict[int, Any]) -> tuple[Any, dict[str, Any]]:
        """Calls fn on new containers. Returns its result, and the leaves that it put in them."""
        leaves = [arrays.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        args, kwargs, owner = given = jax.tree.unflatten(self._tree, leaves)
        try:
            fn = partial(self._method, owner) if self._method else owner
            result = fn(*args, **kwargs)
            old = set(map(id, leaves))
            new = [(k, x) for k, x in jax.tree.leaves_with_path(given) if id(x) not in old]
            return result, {place_name(*_place(keys)): leaf for keys, leaf in new}
        finally:
            self.restore()

    def restore(self) -> None:
        self._snapshot.restore()


class FlatCall:
    """A function from the differentiated arrays to the floating-point results."""

    def __init__(self, call: Call) -> None:
        self._arguments = arguments = Arguments(call)
        self._varied = arguments.differentiated()
        self.inputs = [(*arguments.place(i), arguments.arrays[i]) for i in self._varied]
        self.result_paths: list[str] = []
        self.unchecked = [
            Unchecked(
                place_name(*_place(keys)),
                f"its arrays cannot be varied, because {type(leaf).__name__} is no pytree or "
                "has fewer than 16 bits; register the class, or leave it out with argnums",
            )
            for keys, leaf in zip(arguments.keys, arguments.leaves, strict=True)
            if keys[0].idx != 2 and not is_inexact(leaf) and call.selects(_place(keys)[0])
            if any(_is_hidden(item) for _, item in reachable(leaf))
        ]

    def __call__(self, arrays: Sequence[Any], at_least: Precision | None = None) -> list[Any]:
        """The other arrays that fn gets are widened to `at_least`."""
        varied = dict(zip(self._varied, arrays, strict=True))
        others = {
            i: _fresh(x, at_least) for i, x in self._arguments.arrays.items() if i not in varied
        }
        found = named_leaves(self._arguments.invoke(varied | others)[0])
        self.result_paths = [path for path, leaf in found if is_inexact(leaf)]
        return [leaf for _, leaf in found if is_inexact(leaf)]


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    return [(_path(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(tree)]


def widened_dtype(dtype: Any, at_least: Precision | None) -> Any:
    own = PRECISIONS.get(str(dtype))
    if own is None or at_least is None or own.eps <= at_least.eps:
        return dtype
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    return np.dtype(np.complex128 if is_complex else at_least.name)


def _fresh(leaf: Any, at_least: Precision | None) -> Any:
    dtype = widened_dtype(leaf.dtype, at_least)
    return jnp.array(leaf, copy=True) if dtype == leaf.dtype else leaf.astype(dtype)


def is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and str(leaf.dtype) in PRECISIONS


def _is_hidden(item: Any) -> bool:
    return isinstance(item, jax.Array) and jnp.issubdtype(item.dtype, jnp.inexact)


def _is_model(item: Any) -> bool:
    return any(base.__module__.startswith("flax.nnx") for base in type(item).__mro__)


def _place(keys: Sequence[Any]) -> tuple[int | None, str]:
    match keys[0].idx:
        case 0:
            return keys[1].idx, _path(keys[2:])
        case 1:
            return None, _path([GetAttrKey(keys[1].key), *keys[2:]])
    return None, _path(keys[1:])


def _path(keys: Sequence[Any]) -> str:
    """``['w']`` or ``[0]['w']`` in plain containers, and ``layers.0.weight`` in a model."""
    if not any(isinstance(key, GetAttrKey) for key in keys):
        return keystr(tuple(keys))
    # Flax NNX keeps each array in the attribute `value` of a Variable.
    text = keystr(tuple(keys)).removesuffix(".value" if len(keys) > 1 else "")
    plain, dot, rest = text.partition(".")
    return (plain + dot + re.sub(r"\[(\d+)\]", r".\1", rest)).lstrip(".")
