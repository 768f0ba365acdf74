"""The journal of a JAX call: runs or traces it, says what changed, and undoes that."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any

import jax

from edgewise._backends.jax import ahead, arrays, compat
from edgewise._backends.jax.arguments import Arguments, path_of
from edgewise._backends.jax.interpreter import traced
from edgewise._backends.jax.jaxprs import AnyJaxpr
from edgewise._backends.jax.saving import SavedArrays
from edgewise._backends.jax.static import new_static_fields
from edgewise._backends.jax.stream import Stream
from edgewise._backends.jax.torch_state import OLDEST_TORCH, TorchState
from edgewise._core import guards
from edgewise._core.call import Call
from edgewise._core.ops import Observer
from edgewise._core.places import Place
from edgewise._core.report import Unchecked, listed
from edgewise._core.undo.journal import Journal


class JaxJournal(Journal):
    framework = "jax"
    is_array = staticmethod(arrays.is_array)

    def __init__(self, call: Call) -> None:
        self._saved, self._torch_state = SavedArrays(), TorchState(self)
        self._may_donate = self._is_tracing = False
        super().__init__(call)
        self.arguments = Arguments(self)
        # Even a single operation of jax.numpy is compiled.
        self.is_compiled = True

    @classmethod
    def is_read_whole(cls, kind: type) -> bool:
        return compat.is_pytree_class(kind)

    def bytes_of_array(self, item: Any) -> int:
        return arrays.bytes_in(item)

    def save_memory(self, found: list[Any]) -> Iterable[Any]:
        self._saved.save(found)
        if self._may_donate:
            self._saved.copy()
        return [*super().save_memory(found), *self._torch_state.save(found)]

    @contextmanager
    def streaming(self, observer: Observer | None) -> Iterator[None]:
        with ExitStack() as exits:
            if not self._is_tracing:
                exits.callback(setattr, self, "_may_donate", False)
                self._may_donate = True
                self._saved.copy()
            if observer or self._is_tracing:
                exits.enter_context(compat.observed_tracing())
                exits.enter_context(compat.lifting_flax_guard())
            if observer:
                forecasts = getattr(observer, "forecasts", [ahead.as_written])
                stream = observer if isinstance(observer, Stream) else Stream(observer, forecasts)
                stream.gpu, stream.progress = self.gpu, self.progress
                exits.callback(lambda: self.losses.extend(stream.unread.values()))
                exits.enter_context(stream.running())
            yield

    def execute(self, function: Callable[[], Any], observer: Any = None) -> Any:
        def finished() -> Any:
            # An error in a compiled program shows only when its results are awaited.
            result = function()
            jax.block_until_ready([x for _, x in self.leaves(result) if arrays.is_live(x)])
            return result

        return super().execute(finished, observer)

    def trace(self, function: Callable[..., Any], *args: Any) -> AnyJaxpr:
        """The jaxpr of a function that calls fn."""
        self._is_tracing = True
        try:
            with self.undoing():
                return self.execute(lambda: traced(function, *args))
        finally:
            self._is_tracing = False

    def outside(self) -> AbstractContextManager[object]:
        return compat.evaluating()

    def may_use_accelerator(self) -> bool:
        return jax.default_backend() != "cpu"

    def leaves(self, value: Any, with_static: bool = False) -> Iterable[tuple[str, Any]]:
        try:
            leaves = jax.tree.leaves_with_path(value, compat.is_leaf)
            static = new_static_fields(value, self.snapshots.values()) if with_static else []
            return [(path_of(keys), leaf) for keys, leaf in leaves] + static
        except (TypeError, ValueError):
            # JAX must sort the keys of a dict, and cannot if they are of several types.
            return [("", value)]

    def place_of(self, item: Any) -> Place | None:
        place = super().place_of(item)
        return self._argument_places.get(id(item), place) if arrays.is_array(item) else place

    @cached_property
    def _argument_places(self) -> dict[int, Place]:
        """The place of each argument's array, by id, as JAX names the leaves of a pytree."""
        found = reversed(self.arguments.arrays.items())
        return {id(array): self.arguments.place(position) for position, array in found}

    def changed_arrays(self) -> Iterator[Any]:
        yield from super().changed_arrays()
        # Under a transformation it cannot be told yet.
        yield from self._saved.refs() if self._is_tracing else self._saved.changed_refs()

    def unseen(self) -> list[Unchecked]:
        unchecked = []
        if changed := self.names_of(self._torch_state.changed()):
            reason = "edgewise followed only the JAX code. Check the PyTorch code by itself"
            unchecked.append(Unchecked(f"what fn changes in PyTorch ({listed(changed)})", reason))
        if unsaved := self.names_of(self._torch_state.unsaved.values()):
            reason = (
                f"with a PyTorch older than {OLDEST_TORCH}, edgewise can neither see nor undo a "
                "change to a tensor. Upgrade PyTorch, or convert the tensors outside of fn"
            )
            unchecked.append(Unchecked(listed(unsaved), reason))
        return unchecked

    def restore_memory(self) -> None:
        guards.call_each(super().restore_memory, self._saved.restore, self._torch_state.restore)
