"""Turns a call into a function of arrays, which is what a transformation of JAX needs."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.tree_util import GetAttrKey, keystr

from edgewise._backends.jax import compat
from edgewise._backends.jax.arrays import dtype_of, is_array, is_ref
from edgewise._core.dtypes import PRECISIONS, Precision, wider
from edgewise._core.outputs import Outputs, collect, output_of, results_in
from edgewise._core.places import Place
from edgewise._core.undo.journal import Journal


class Arguments:
    """The leaves of a call's arguments, and of fn if that is a model."""

    def __init__(self, journal: Journal) -> None:
        self.journal, call = journal, journal.call
        # A bound method is no pytree, but the model that it belongs to may be.
        self._method = call.fn.__func__ if inspect.ismethod(call.fn) else None
        owner = call.fn.__self__ if inspect.ismethod(call.fn) else call.fn
        found, self._tree = jax.tree.flatten_with_path(
            (call.args, call.kwargs, owner), compat.is_leaf
        )
        self.keys = [keys for keys, _ in found]
        self.leaves = [leaf for _, leaf in found]
        if any(isinstance(leaf, jax.core.Tracer) for leaf in self.leaves):
            raise TypeError("expected concrete arrays, got a tracer: call this outside of jit")
        self.arrays = {i: x for i, x in enumerate(self.leaves) if is_array(x) and not is_ref(x)}
        # A pytree may keep its leaves where no attribute leads.
        journal.add(self.leaves)

    def place(self, position: int) -> Place:
        return _place(self.keys[position])

    def is_part_of_fn(self, position: int) -> bool:
        """Whether the leaf belongs to the model that is called, and to none of its arguments."""
        return bool(self.keys[position][0].idx == 2)

    def differentiated(self) -> list[int]:
        call = self.journal.call
        inexact = {i: self.place(i).argnum for i, x in self.arrays.items() if is_inexact(x)}
        chosen = {i: argnum for i, argnum in inexact.items() if call.selects(argnum)}
        call.require_inputs(list(chosen.values()), "a floating-point JAX array")
        return list(chosen)

    def invoke(self, arrays: dict[int, Any]) -> tuple[Any, Callable[[], Outputs]]:
        """Calls fn on new containers that hold `arrays`. Also returns how to get all outputs."""
        journal = self.journal
        leaves = [arrays.get(i, journal.current(leaf)) for i, leaf in enumerate(self.leaves)]
        args, kwargs, owner = given = jax.tree.unflatten(self._tree, leaves)
        fn = partial(self._method, owner) if self._method else owner
        with compat.lifting_flax_guard():
            returned = journal.invoke(replace(journal.call, fn=fn, args=args, kwargs=kwargs))

        def outputs() -> Outputs:
            found, old = collect(journal, returned), set(map(id, leaves))
            before = dict(zip(self.keys, self.leaves, strict=True))
            for keys, leaf in jax.tree.leaves_with_path(given, compat.is_leaf):
                if id(leaf) in old:
                    continue
                for path, item in results_in(journal, leaf, [], journal.keeps_all_values):
                    output = output_of(journal, item, "state", None if path else before.get(keys))
                    found.add(f"{_place(keys)} {path}".strip(), output)
            return found

        return returned, outputs


def upcast_dtype(dtype: Any, at_least: Precision | None) -> Any:
    name = wider(str(dtype), at_least)
    return dtype if name == str(dtype) else np.dtype(name)


def upcast(value: Any, at_least: Precision | None) -> Any:
    is_narrow = wider(dtype_of(value), at_least) != dtype_of(value) and not holds_ref(value)
    return value.astype(upcast_dtype(value.dtype, at_least)) if is_narrow else value


def holds_ref(value: Any) -> bool:
    """Whether it is a Ref, or a tracer of one."""
    return is_array(value) and isinstance(jax.typeof(value), jax.ref.AbstractRef)


def is_inexact(leaf: Any) -> bool:
    return is_array(leaf) and str(leaf.dtype) in PRECISIONS and not holds_ref(leaf)


def _place(keys: Sequence[Any]) -> Place:
    match keys[0].idx:
        case 0:
            return Place(keys[1].idx, path_of(keys[2:]))
        case 1:
            return Place(None, path_of([GetAttrKey(keys[1].key), *keys[2:]]))
    return Place(None, path_of(keys[1:]))


def path_of(keys: Sequence[Any]) -> str:
    """``['w']`` or ``[0]['w']`` in plain containers, and ``.layers.0.weight`` in a model."""
    if not any(isinstance(key, GetAttrKey) for key in keys):
        return keystr(tuple(keys))
    # Flax NNX keeps each array in the attribute `value` of a Variable.
    text = keystr(tuple(keys)).removesuffix(".value" if len(keys) > 1 else "")
    plain, dot, rest = text.partition(".")
    return plain + dot + re.sub(r"\[(\d+)\]", r".\1", rest)
