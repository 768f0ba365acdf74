"""Saves the tensors of a PyTorch call. A storage is copied just before the first op writes to it.

Compiled code and kernels of other packages write with no op that can be seen. So once one of those
starts, every tensor that the call reaches is copied. A captured CUDA graph writes to addresses,
which no Python object need lead to, so the run is stopped before it replays one.
"""

import re
import sys
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from edgewise._backends.torch import arrays, compat, devices
from edgewise._backends.torch.attention import FusedDropout
from edgewise._backends.torch.generators import RandomState, random_state, set_random_state
from edgewise._backends.torch.memory import SavedTensor, Storages
from edgewise._backends.torch.ranks import Ranks
from edgewise._core.backend import backend_named
from edgewise._core.call import Call, CannotUndo
from edgewise._core.location import is_library
from edgewise._core.memory import Allowance
from edgewise._core.objects import is_left_alone
from edgewise._core.undo.journal import Journal

# These hand memory to code whose writes are not seen.
_RAW_ACCESS = {"numpy", "data_ptr", "resize_"}

# The modules whose `replay` launches a captured graph.
_GRAPHS = ("torch.cuda.graphs", "torch.xpu.graphs", "torch.mtia.mtia_graph")

# Its functions for trees, which PyTorch code may use too, are elsewhere.
_COMPUTES_IN_JAX = re.compile(r"jax._src.(numpy|lax|nn|dispatch|pjit)\b")
# JAX does not export this class.
_JITTED_FUNCTION = "PjitFunction"


class TensorJournal(Journal):
    """The part of the journal that the op stream reports to. `TorchJournal` adds the runs."""

    framework = "torch"
    is_array = staticmethod(arrays.is_array)
    compiler_attributes = compat.COMPILER_ATTRIBUTES

    def __init__(self, call: Call) -> None:
        # By id: those that the call reaches, and those that only this run's ops have shown.
        self.tensors: dict[int, SavedTensor] = {}
        self._passing: dict[int, SavedTensor] = {}
        self.storages, self.ranks = Storages(), Ranks()
        # Each custom Function that shows only during a backward pass, as in a reentrant checkpoint.
        self.nested_functions: dict[type, None] = {}
        self.is_exposed = self._is_running = False
        # Whether this run has handed floats to NumPy.
        self.has_exported = False
        self.has_run_jax = False
        # The JAX backend's `SavedArrays`, once the call names a JAX array, which it may donate.
        self.jax_arrays: Any = None
        self.fused_dropout = FusedDropout()
        # Whether a run has seeded the dropout of cuDNN's recurrent layers.
        self.has_seeded_cudnn = False
        self._room_for_gradients = Allowance(devices.untouched_bytes)
        self._generator_ids: set[int] = set()
        self._harmless: set[object] = {None}
        super().__init__(call)
        self.add_generator(random_state, self._set_random_state)

    def _set_random_state(self, state: RandomState) -> None:
        # If a run seeded cuDNN, the next plain call was about to, and still must.
        set_random_state(state, reseeds_cudnn=self.has_seeded_cudnn)

    # Saving

    def save_memory(self, found: list[Any]) -> Iterable[Any]:
        further = list(super().save_memory(found))
        if jax := sys.modules.get("jax"):
            self._note_jitted_functions(found)
            self._save_jax_arrays(jax, found)
        new = []
        with compat.unobserved():
            for item in found:
                if arrays.is_array(item):
                    if id(item) not in self.tensors:
                        self.tensors[id(item)] = self._passing.get(id(item)) or self._saved(item)
                        new.append(self.tensors[id(item)])
                    saved = self.tensors[id(item)]
                    # 0 stands for no storage, and always stays in the set.
                    if saved.storage:
                        self.storages.made.discard(saved.storage)
                    hooks = [hook for table in saved.hooks for hook in table.values()]
                    further += [saved.kept_grad, *hooks, *compat.inner_tensors(item)]
                elif type(item) is torch.Generator:
                    self.save_generator(item)
                elif compat.is_scripted(item) and isinstance(item, torch.nn.Module):
                    further += [*item.parameters(), *item.buffers()]
            if self._is_running:
                if self.is_exposed:
                    self._back_up(new)
                self.substitute(copies_with_history(new))
        return further

    def _note_jitted_functions(self, found: list[Any]) -> None:
        """Once compiled, one runs no Python code for the hook to see, so it is taken as called."""
        jitted = [x for x in found if type(x).__name__ == _JITTED_FUNCTION]
        self.has_run_jax |= any(map(self.is_named, jitted))

    def _save_jax_arrays(self, jax: Any, found: list[Any]) -> None:
        # Another package may have imported a JAX that is too old to have Refs.
        kinds = jax.Array, getattr(jax, "Ref", jax.Array)
        if named := [x for x in found if issubclass(type(x), kinds) and self.is_named(x)]:
            # Loaded only now, since many programs import JAX and never use it.
            backend: Any = backend_named("jax")
            self.jax_arrays = self.jax_arrays or backend.SavedArrays()
            self.jax_arrays.save(named)
            self.jax_arrays.copy()

    def bytes_of_array(self, item: Any) -> int:
        with compat.unobserved():
            has_memory = arrays.is_array(item) and compat.storage_id(item)
            return int(item.untyped_storage().nbytes()) if has_memory else 0

    def _saved(self, tensor: Tensor) -> SavedTensor:
        gradient = tensor.grad if tensor.is_leaf else None
        # If this run may have written to it already, its present values are not the old ones.
        is_intact = gradient is not None and not self.storages.has_copy(compat.storage_id(gradient))
        return SavedTensor(tensor, self._room_for_gradients if is_intact else None)

    def save_generator(self, generator: torch.Generator) -> None:
        # An op gets another Python object for the same generator.
        if compat.id_of(generator) not in self._generator_ids:
            self._generator_ids.add(compat.id_of(generator))
            self.add_generator(generator.get_state, generator.set_state)

    def save_tensor(self, tensor: Tensor, is_written: bool | None = None) -> None:
        """Saves a tensor that an op shows, and its storage too unless `is_written` is None."""
        key = compat.storage_id(tensor)
        if key and key in self.storages.made:
            return
        with compat.unobserved():
            if id(tensor) not in self.tensors and id(tensor) not in self._passing:
                self._passing[id(tensor)] = self._saved(tensor)
            if key and is_written is not None:
                self.storages.back_up(tensor.untyped_storage(), is_written)

    def guard_call(self, frame: FrameType) -> bool:
        if frame.f_code.co_name != "replay" or frame.f_globals.get("__name__") not in _GRAPHS:
            return False
        # The compiler's graphs write to tensors that the call reaches, and can run op by op too.
        if not compat.is_replayed_by_compiler(frame.f_back):
            self.has_met_graph = True
            raise CannotUndo(
                "fn was stopped before it replayed a captured CUDA graph, because edgewise can "
                "neither see the operations in a graph nor undo what they write. Diagnose the "
                "uncaptured step instead: pass the function that the graph was captured from"
            )
        return True

    def meet_library_code(self, code: CodeType) -> bool:
        is_compiled = compat.starts_compiled_code(code)
        is_jax = bool(_COMPUTES_IN_JAX.search(code.co_filename))
        is_kernel = "triton" in code.co_filename or code.co_name in ("replay", "__dlpack__")
        self.is_compiled |= is_compiled
        self.has_run_kernel |= is_kernel
        self.has_run_jax |= is_jax
        if is_kernel or is_compiled:
            self._expose()
        return is_compiled or is_jax or is_kernel

    def meet_builtin(self, function: Any) -> None:
        if function.__module__ not in self._harmless:
            self._harmless.add(function.__module__)
            if not is_library(function.__module__) and not is_left_alone(function.__module__):
                self.has_run_kernel = True
                self._expose()
        elif function.__name__ in _RAW_ACCESS:
            owner = function.__self__
            with compat.unobserved():
                if isinstance(owner, Tensor) and compat.storage_id(owner):
                    self.has_exported |= function.__name__ == "numpy" and owner.is_floating_point()
                    owner = owner.untyped_storage()
                if isinstance(owner, torch.UntypedStorage):
                    self.storages.back_up(owner)

    def _expose(self) -> None:
        if not self.is_exposed:
            self.is_exposed = True
            with compat.unobserved():
                self._back_up(self.tensors.values())

    def _back_up(self, tensors: Iterable[SavedTensor]) -> None:
        for saved in tensors:
            if saved.storage and saved.data is not None:
                self.storages.back_up(saved.data.untyped_storage())


def copies_with_history(
    tensors: list[SavedTensor], sources: dict[int, Tensor] | None = None
) -> dict[int, Tensor]:
    """An op in place would rewrite a tensor's history for good, so fn gets a copy of such a one."""
    originals = {id(saved.tensor): saved.tensor for saved in tensors if saved.node}
    with torch.enable_grad():
        return {key: (sources or originals)[key].clone() for key in originals}
