"""Turns a call into a function from a list of arrays to a list of arrays."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, keystr

from edgewise._backend import PRECISIONS, Precision, Unchecked
from edgewise._call import Call, place_name
from edgewise._state import reachable


class FlatCall:
    """Calls fn on new containers and new buffers, so that it can edit or donate them."""

    def __init__(self, call: Call) -> None:
        fn = call.fn
        # A bound method is no pytree, but the model that it belongs to may be.
        self._method = fn.__func__ if inspect.ismethod(fn) else None
        owner = fn.__self__ if inspect.ismethod(fn) else fn
        found, self._tree = jax.tree.flatten_with_path((call.args, call.kwargs, owner))
        self._leaves = [leaf for _, leaf in found]
        self._snapshot = call.snapshot(_is_model)
        self._varied: list[int] = []
        self.inputs: list[tuple[int | None, str, jax.Array]] = []
        self.unchecked: list[Unchecked] = []
        self.result_paths: list[str] = []
        for position, (keys, leaf) in enumerate(found):
            if isinstance(leaf, jax.core.Tracer):
                raise TypeError("expected concrete arrays, got a tracer: call this outside of jit")
            argnum, path = _place(keys)
            if not call.selects(argnum):
                continue
            if _is_inexact(leaf):
                self._varied.append(position)
                self.inputs.append((argnum, path, leaf))
            elif keys[0].idx != 2 and any(_is_hidden(item) for _, item in reachable(leaf)):
                reason = (
                    f"its arrays cannot be varied, because {type(leaf).__name__} is no pytree or "
                    "has fewer than 16 bits; register the class, or leave it out with argnums"
                )
                self.unchecked.append(Unchecked(place_name(argnum, path), reason))
        call.require_inputs([argnum for argnum, _, _ in self.inputs], "a floating-point JAX array")

    def __call__(self, arrays: Sequence[Any], at_least: Precision | None = None) -> list[Any]:
        """fn's floating-point results. The other arrays that it gets are widened to `at_least`."""
        varied = dict(zip(self._varied, arrays, strict=True))
        leaves = [
            varied[i] if i in varied else _fresh(leaf, at_least)
            for i, leaf in enumerate(self._leaves)
        ]
        args, kwargs, owner = jax.tree.unflatten(self._tree, leaves)
        try:
            result = (
                self._method(owner, *args, **kwargs) if self._method else owner(*args, **kwargs)
            )
        finally:
            self._snapshot.restore()
        found = [(k, leaf) for k, leaf in jax.tree.leaves_with_path(result) if _is_inexact(leaf)]
        self.result_paths = [_path(keys) for keys, _ in found]
        return [leaf for _, leaf in found]


def widened_dtype(dtype: Any, at_least: Precision | None) -> Any:
    own = PRECISIONS.get(str(dtype))
    if own is None or at_least is None or own.eps <= at_least.eps:
        return dtype
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    return np.dtype(np.complex128 if is_complex else at_least.name)


def _fresh(leaf: Any, at_least: Precision | None) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    dtype = widened_dtype(leaf.dtype, at_least)
    return jnp.array(leaf, copy=True) if dtype == leaf.dtype else leaf.astype(dtype)


def _is_inexact(leaf: Any) -> bool:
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
