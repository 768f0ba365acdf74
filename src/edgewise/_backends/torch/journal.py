"""The journal of a PyTorch call. A storage is copied just before the first op that writes to it.

Compiled code and kernels of other packages write with no op that can be seen. So once one of those
starts, every tensor that the call reaches is copied.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from edgewise._backends.torch import arrays, compat, devices
from edgewise._backends.torch.attention import FusedDropout
from edgewise._backends.torch.generators import RandomState, random_state, set_random_state
from edgewise._backends.torch.memory import SavedTensor, Storages
from edgewise._backends.torch.ranks import Ranks
from edgewise._backends.torch.stream import Stream
from edgewise._core.call import Call
from edgewise._core.guards import Interrupts, Unprofiled
from edgewise._core.iterators import Replay
from edgewise._core.journal import Journal
from edgewise._core.location import is_library
from edgewise._core.memory import Allowance
from edgewise._core.objects import is_left_alone
from edgewise._core.ops import Observer
from edgewise._core.places import Place

# These hand memory to code whose writes are not seen.
_RAW_ACCESS = {"numpy", "data_ptr", "resize_"}


# These are called in the middle of compiled steps.
for _function in (Journal.hook, Journal.importing_hook, Replay.__next__, Interrupts.receive):
    compat.never_compiled(_function)


class TorchJournal(Journal):
    framework = "torch"
    is_array = staticmethod(arrays.is_array)

    def __init__(self, call: Call) -> None:
        # By id: those that the call reaches, and those that only this run's ops have shown.
        self.tensors: dict[int, SavedTensor] = {}
        self._passing: dict[int, SavedTensor] = {}
        self.storages, self.ranks = Storages(), Ranks()
        self.stream = Stream(self, None)
        # Each custom Function that shows only during a backward pass, as in a reentrant checkpoint.
        self.nested_functions: dict[type, None] = {}
        self.is_exposed = self._is_running = False
        # Whether this run has handed floats to NumPy.
        self.has_exported = False
        self.fused_dropout = FusedDropout()
        # Whether a run has seeded the dropout of cuDNN's recurrent layers.
        self.has_seeded_cudnn = False
        self._room_for_gradients = Allowance(devices.untouched_bytes)
        self._cut: dict[int, tuple[Tensor, Tensor]] = {}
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
        with compat.unobserved():
            for item in found:
                if arrays.is_array(item):
                    saved = self._passing.get(id(item)) or self._saved(item)
                    self.tensors[id(item)] = saved
                    self.storages.made -= {saved.storage} - {0}
                    hooks = [hook for table in saved.hooks for hook in table.values()]
                    further += [saved.kept_grad, *hooks, *compat.inner_tensors(item)]
                elif type(item) is torch.Generator:
                    self.save_generator(item)
                elif compat.is_scripted(item) and isinstance(item, torch.nn.Module):
                    further += [*item.parameters(), *item.buffers()]
            new = [self.tensors[id(item)] for item in found if id(item) in self.tensors]
            if self._is_running:
                self._back_up(new if self.is_exposed else [])
                self.substitute(_copies_with_history(new))
        return further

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
        """For one that an op shows. `is_written` is None if its numbers are safe."""
        key = compat.storage_id(tensor)
        if key and key in self.storages.made:
            return
        with compat.unobserved():
            if id(tensor) not in self.tensors and id(tensor) not in self._passing:
                self._passing[id(tensor)] = self._saved(tensor)
            if key and is_written is not None:
                self.storages.back_up(tensor.untyped_storage(), is_written)

    def meet_library_code(self, code: CodeType) -> None:
        self.is_compiled |= compat.starts_compiled_code(code)
        is_kernel = "triton" in code.co_filename or code.co_name in ("replay", "__dlpack__")
        if is_kernel or compat.starts_compiled_code(code):
            self._expose()

    def meet_builtin(self, function: Any) -> None:
        if function.__module__ not in self._harmless:
            self._harmless.add(function.__module__)
            if not is_library(function.__module__) and not is_left_alone(function.__module__):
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

    # Running

    @contextmanager
    def streaming(self, observer: Observer | None) -> Iterator[None]:
        self.stream, self.has_exported = Stream(self, observer), False
        if self.is_exposed:
            with compat.unobserved():
                self._back_up(self.tensors.values())
        with ExitStack() as exits:
            # Ctrl-C can strike between a switch and the block that would switch it back.
            exits.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
            exits.callback(torch.set_default_dtype, torch.get_default_dtype())
            # Autocast would keep using its narrow copies of weights that have changed since.
            torch.clear_autocast_cache()
            exits.callback(torch.clear_autocast_cache)
            exits.callback(setattr, self, "_is_running", False)
            self._is_running = True
            exits.enter_context(self.stream.running())
            yield

    def outside(self) -> AbstractContextManager[object]:
        return compat.without_dispatch_modes()

    def invoke(self, call: Call | None = None, inputs: dict[int, Tensor] | None = None) -> Any:
        """`inputs` has tensors that fn gets in place of others, by the ids of those."""
        with Unprofiled():
            inputs = inputs or {}
            if with_history := [saved for saved in self.tensors.values() if saved.node]:
                given = {id(s.tensor): self._without_history(s.tensor) for s in with_history}
                inputs = inputs | _copies_with_history(with_history, given | inputs)
            self.substitute(inputs)
        return super().invoke(call)

    def _without_history(self, tensor: Tensor) -> Tensor:
        """The history of an argument is not part of fn, so a leaf stands in for it."""
        if not self.is_in_arguments(tensor):
            return tensor
        if id(tensor) not in self._cut:
            leaf = tensor.detach().requires_grad_()
            self._cut[id(tensor)] = self._cut[id(leaf)] = tensor, leaf
        return self._cut[id(tensor)][1]

    def is_stand_in(self, tensor: Tensor) -> bool:
        return id(tensor) in self._cut and self._cut[id(tensor)][1] is tensor

    def place_of(self, item: Any) -> Place | None:
        return super().place_of(self._cut[id(item)][0] if id(item) in self._cut else item)

    def on_any_rank(self, condition: bool) -> bool:
        return self.ranks.agree(condition)

    @property
    def communicates(self) -> bool:
        return bool(self.ranks.groups)

    def alone(self) -> AbstractContextManager[object]:
        return self.ranks.alone()

    # What a run did, and undoing it

    def changed_arrays(self) -> Iterator[Any]:
        yield from super().changed_arrays()
        weights = [s for s in self._passing.values() if s.requires_grad and not s.node]
        gradients = {id(part) for s in self.tensors.values() for part in _with_parts(s.grad)}
        for saved in (*self.tensors.values(), *weights):
            is_changed = saved.is_rebound or self.storages.was_written(saved.storage)
            if is_changed and id(saved.tensor) not in gradients:
                yield saved.tensor

    def gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        if any(flag.item() for flag in self.stream.scaler_flags):
            self.has_skipped_step = True
            return
        for saved in (self.tensors | self._passing).values():
            gradient = saved.tensor.grad if saved.has_grad and saved.tensor.is_leaf else None
            if gradient is not None and (gradient is not saved.grad or self._is_changed(gradient)):
                place = self.place_of(saved.tensor)
                if self.call.selects(place and place.argnum):
                    yield saved.tensor, gradient

    def _is_changed(self, tensor: Tensor) -> bool:
        saved = self.tensors.get(id(tensor))
        keys = map(compat.storage_id, _with_parts(tensor))
        return any(map(self.storages.was_written, keys)) or bool(saved and saved.is_rebound)

    def restore_memory(self) -> None:
        tensors = (self.tensors | self._passing).values()
        with compat.unobserved():
            self.storages.restore()
            for saved in tensors:
                saved.restore()
            for saved in tensors:
                saved.restore_grad()
        super().restore_memory()
        self.storages, self._passing = Storages(), {}
        self.stream = Stream(self, None)


def _with_parts(tensor: Tensor | None) -> list[Tensor]:
    return [] if tensor is None else [tensor, *compat.inner_tensors(tensor)]


def _copies_with_history(
    tensors: list[SavedTensor], sources: dict[int, Tensor] | None = None
) -> dict[int, Tensor]:
    """An op in place would rewrite a tensor's history for good, so fn gets a copy of such a one."""
    keys = {id(saved.tensor): saved.tensor for saved in tensors if saved.node}
    with torch.enable_grad():
        return {key: (sources or keys)[key].clone() for key in keys}
