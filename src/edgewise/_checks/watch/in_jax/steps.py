"""A watched step in JAX. Its old state is what it was given, so only donated arrays need a copy."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from edgewise._backends.jax import arrays, compat
from edgewise._checks.watch.checkpoint import Checkpoint
from edgewise._checks.watch.steps import Finding, Roots, Sentry, Step

# Whether a step donates is learned from this many. JAX may refuse a donation in the first.
_FIRST_STEPS = 3


class JaxSentry(Sentry):
    arrays = arrays

    def __init__(self) -> None:
        super().__init__()
        self.donates = self.donates_at_times = False
        # The arrays that the last step did not donate, such as frozen weights, by id.
        self.kept: dict[int, weakref.ref[Any]] = {}

    def is_leaf(self, kind: type) -> bool:
        return issubclass(kind, jax.Array | jax.core.Tracer) or kind is jax.Ref

    def is_read_whole(self, kind: type) -> bool:
        return compat.is_pytree_class(kind)

    def holds_weights(self, container: Any, first: Any) -> bool:
        # A list of arrays that is no argument is more often a dataset, or the losses so far.
        is_layer = compat.is_pytree_class(type(first)) and type(first) not in (dict, list, tuple)
        return is_layer or (isinstance(container, dict) and any(map(_is_tensor, _leaves(first))))

    def begin(self, roots: Roots, left_out: Iterable[Any] = ()) -> "JaxStep":
        return JaxStep(self, roots, left_out)


class JaxStep(Step):
    sentry: JaxSentry

    def __init__(self, sentry: JaxSentry, roots: Roots, left_out: Iterable[Any]) -> None:
        super().__init__(sentry, roots, left_out)
        found = [*self.checkpoint.leaves, *_leaves([item for _, item in roots])]
        self._given = {id(x): x for x in found if sentry.is_leaf(type(x))}
        if any(isinstance(x, jax.core.Tracer) for x in _leaves([item for _, item in roots])):
            raise TypeError(
                "a watched step needs concrete arrays, got a tracer: write watch(jax.jit(step)), "
                "with watch outermost"
            )
        self._refs = [(x, x[...]) for x in self._given.values() if arrays.is_ref(x)]
        self._buffers = [compat.buffer_of(x) for x in self._given.values() if _is_live(x)]
        at_risk = self._buffers if sentry.donates or sentry.begun <= _FIRST_STEPS else []
        if not sentry.donates_at_times:
            at_risk = [x for x in at_risk if not self._was_kept(x)]
        alike = defaultdict(list)
        for array in at_risk:
            alike[array.sharding, array.committed].append(array)
        self._copies: dict[int, Any] = {}
        for group in alike.values():
            self._copies.update(zip(map(id, group), _copied(group), strict=True))

    def _was_kept(self, array: Any) -> bool:
        return id(array) in self.sentry.kept and self.sentry.kept[id(array)]() is array

    def finish(self, result: Any) -> Finding:
        sentry, donated = self.sentry, [x for x in self._buffers if x.is_deleted()]
        sentry.donates |= bool(donated)
        sentry.donates_at_times |= any(map(self._was_kept, donated))
        sentry.kept = {id(x): weakref.ref(x) for x in self._buffers if not x.is_deleted()}

        leaves = _leaves(result)
        returned = {id(x): x for x in leaves if _is_live(x)}
        # What is no pytree is opened too: a model of NNX and a method's `self` get new arrays.
        after, others = Checkpoint(sentry), [x for x in leaves if id(x) not in returned]
        after.add([], others)
        returned |= {id(x): x for x in self.floats_in(others, after)}
        after.add(self.roots)
        stored = {id(x): x for x in after.leaves if id(x) not in self._given and _is_live(x)}
        refs = [ref[...] for ref, _ in self._refs]
        return self.judge_results([*(returned | stored).values(), *refs])

    def are_finite(self, items: Sequence[Any]) -> bool:
        by_devices = defaultdict(list)
        for item in items:
            by_devices[frozenset(item.devices()) if _is_live(item) else None].append(item)
        on_host = by_devices.pop(None, [])
        answers = jax.device_get([_has_finite_sum(group) for group in by_devices.values()])
        return all(answers) and all(map(arrays.is_finite, on_host))

    def inputs(self) -> Iterable[Any]:
        kept = (self._copies.get(id(x), x) for x in self._buffers)
        return [*filter(_is_live, kept), *(before for _, before in self._refs)]

    def overwritten(self) -> list[Any]:
        return [x for x in self._buffers if x.is_deleted() and id(x) not in self._copies]

    def restore(self) -> None:
        super().restore()
        for array in self._buffers:
            if array.is_deleted() and id(array) in self._copies:
                copy = self._copies.pop(id(array))
                is_in_place = copy.sharding == array.sharding
                compat.revive(array, copy if is_in_place else jax.device_put(copy, array.sharding))
        for ref, before in self._refs:
            ref[...] = before


@jax.jit
def _copied(group: list[jax.Array]) -> list[jax.Array]:
    # For a few hundred arrays, one call takes less than half the time of `device_put`.
    return [array.copy() for array in group]


@jax.jit
def _has_finite_sum(group: list[jax.Array]) -> jax.Array:
    # A sum is four times as fast as `isfinite` on a CPU.
    sums = [x.sum(dtype=jnp.float32 if x.dtype.itemsize < 4 else None) for x in group]
    return jnp.stack([jnp.isfinite(total) for total in sums]).all()


def _leaves(tree: Any) -> list[Any]:
    try:
        return jax.tree.leaves(tree)
    except (TypeError, ValueError):
        # JAX must sort the keys of a dict, and cannot if they are of several types.
        return [tree]


def _is_live(item: Any) -> bool:
    is_concrete = issubclass(type(item), jax.Array) and not isinstance(item, jax.core.Tracer)
    return is_concrete and not arrays.is_ref(item) and not item.is_deleted()


def _is_tensor(item: Any) -> bool:
    return arrays.is_array(item) and item.ndim > 0


sentry = JaxSentry
