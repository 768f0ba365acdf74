"""Saves what a JAX call can change in PyTorch: its random numbers, and the tensors that it names.

Many JAX programs load and augment their data with PyTorch. No op stream announces a write here, so
each tensor is copied as soon as it is found.
"""

import sys
from functools import partial
from typing import Any

from edgewise._core.backend import backend_named
from edgewise._core.undo.journal import Journal

# A JAX program may load its data with an older PyTorch than the PyTorch backend can import.
OLDEST_TORCH = "2.11"


class TorchState:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        # The PyTorch backend's `CopiedTensor` for each tensor, by id.
        self._tensors: dict[int, Any] = {}
        self.unsaved: dict[int, Any] = {}
        self._has_default_generators = False

    def save(self, found: list[Any]) -> list[Any]:
        """Saves the tensors and generators among `found`, and returns what those lead to."""
        if not (torch := sys.modules.get("torch")):
            return []
        if not self._has_default_generators:
            self._has_default_generators = True
            # Grad mode is no generator, but a run must start with it and leave it in the same way.
            self._journal.add_generator(torch.is_grad_enabled, torch.set_grad_enabled)
            found = [torch.default_generator, *torch.cuda.default_generators, *found]
        further = []
        for item in found:
            if type(item) is torch.Generator:
                self._journal.add_generator(item.get_state, item.set_state)
            elif not issubclass(type(item), torch.Tensor) or not self._is_due(item):
                continue
            elif torch.__version__ < OLDEST_TORCH:
                self.unsaved[id(item)] = item
            else:
                backend: Any = backend_named("torch")
                copied = backend.CopiedTensor(item, partial(self._journal.require_room, item))
                self._tensors[id(item)] = copied
                further += copied.further
        return further

    def _is_due(self, tensor: Any) -> bool:
        return id(tensor) not in self._tensors and self._journal.is_named(tensor)

    def changed(self) -> list[Any]:
        return [each.saved.tensor for each in self._tensors.values() if each.has_changed()]

    def restore(self) -> None:
        # Last to first, since a view may have been saved after a write to its base.
        for each in reversed(self._tensors.values()):
            each.restore()
        for each in self._tensors.values():
            each.saved.restore_grad()
