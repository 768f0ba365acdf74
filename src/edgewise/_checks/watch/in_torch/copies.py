"""Which tensors a watched step copies before it starts, and how it puts them back.

Weights and optimizer state get no copy, since a bad step is stopped before they are written. Of the
others, small buffers and batches are always copied. The rest are copied in the first steps, and
from then on only those that were seen to change before the optimizer ran.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from edgewise._backends.torch import compat, devices
from edgewise._backends.torch.memory import SavedTensor
from edgewise._core.memory import Allowance
from edgewise._core.objects import Snapshot

_FIRST_STEPS = 3
# Batch norm's statistics are below this, and change without a new version.
_SMALL_BUFFER = 2**16
# In all, for tensors that are not known to change: in the first steps, and later for new ones.
_FIRST_BYTES, _LATER_BYTES = 2**26, 2**22
# For a smaller copy, asking the GPU for its free memory at each step is not worth the time.
_ALWAYS_FITS = 2**20


@dataclass(slots=True)
class Known:
    """What is remembered of a tensor from step to step."""

    tensor: "weakref.ref[Tensor]"
    changes: bool = False
    # Of a weight: its version after the last step, and its sum when something else last wrote it.
    version: int | None = -1
    total: Tensor | None = None
    is_masked: bool = False


class Memory:
    def __init__(self) -> None:
        self.known: dict[int, Known] = {}
        self.edits_batches = False


class Copies:
    def __init__(self, memory: Memory, number: int) -> None:
        self._memory, self._earlier, memory.known = memory, memory.known, {}
        self.known = memory.known
        self._is_learning = number <= _FIRST_STEPS
        self._room = _FIRST_BYTES if self._is_learning or memory.edits_batches else _LATER_BYTES
        self._room_on_device = Allowance(devices.untouched_bytes)
        self.weights: list[Tensor] = []
        self.versions: list[tuple[Tensor, int | None]] = []
        # By id: a tensor, an alias that keeps its memory, and perhaps a copy.
        self._saved: dict[int, tuple[Tensor, Tensor, Tensor | None]] = {}
        self._compared: list[int] = []
        self._lazy: list[tuple[Snapshot, SavedTensor]] = []

    def add(self, tensors: Iterable[Tensor], buffers: set[int], optimizer_state: set[int]) -> None:
        for tensor in tensors:
            if (key := id(tensor)) in optimizer_state:
                continue
            if type(tensor) is not torch.nn.Parameter and torch.nn.parameter.is_lazy(tensor):
                with compat.unobserved():
                    self._lazy.append((Snapshot(tensor), SavedTensor(tensor)))
                continue
            known = self._earlier.get(key)
            is_new = known is None or known.tensor() is not tensor
            known = self.known[key] = known if known and not is_new else Known(weakref.ref(tensor))
            self.versions.append((tensor, compat.version_of(tensor)))
            is_trained = tensor.requires_grad and tensor.is_leaf
            is_weight = is_trained or isinstance(tensor, torch.nn.Parameter)
            if is_weight:
                self.weights.append(tensor)
            if is_trained or not compat.storage_id(tensor) or tensor.is_nested:
                continue
            is_copied = known.changes or (key in buffers and tensor.nbytes <= _SMALL_BUFFER)
            is_unknown = (is_new or self._is_learning) and not is_weight and not is_copied
            if is_unknown and tensor.nbytes <= self._room:
                self._room -= tensor.nbytes
                self._compared += [key] if self._is_learning else []
                is_copied = True
            alias = tensor.data
            self._saved[key] = tensor, alias, self._copy_of(alias) if is_copied else None

    def _copy_of(self, tensor: Tensor) -> Tensor:
        device = devices.accelerator_of(tensor) if tensor.nbytes > _ALWAYS_FITS else None
        has_room = self._room_on_device.take(device, tensor.nbytes)
        return tensor.clone() if has_room else tensor.cpu()

    def comparisons(self) -> list[Tensor]:
        """Once, before the optimizer runs. A write through `.data` leaves no new version."""
        saved = [self._saved[key] for key in self._compared]
        return [_differs(alias, copy) for _, alias, copy in saved if copy is not None]

    def learn(self, answers: list[float]) -> None:
        changed = [key for key, differs in zip(self._compared, answers, strict=True) if differs]
        self._compared = []
        for key in (*changed, *map(id, self.written())):
            self.known[key].changes = True
            self._memory.edits_batches |= key not in self._earlier and not self._is_learning

    def written(self) -> list[Tensor]:
        return [x for x, version in self.versions if compat.version_of(x) != version]

    def has_copy(self, tensor: Tensor) -> bool:
        return id(tensor) in self._saved and self._saved[id(tensor)][2] is not None

    def before(self) -> list[Tensor]:
        copies = {key: copy for key, (_, _, copy) in self._saved.items() if copy is not None}
        return [copies.get(id(tensor), tensor) for tensor, _ in self.versions]

    def restore(self) -> None:
        for snapshot, saved in self._lazy:
            with compat.unobserved():
                snapshot.restore(lambda name: True)
                saved.restore()
                saved.restore_grad()
        for tensor, alias, copy in self._saved.values():
            if not tensor.is_set_to(alias):
                tensor.data = alias
            if copy is not None and not compat.overlaps_itself(alias) and _differs(alias, copy):
                with torch.inference_mode(alias.is_inference()):
                    alias.copy_(copy)
        for tensor, version in self.versions:
            if version is not None and self.has_copy(tensor):
                compat.set_version(tensor, version)


def _differs(tensor: Tensor, copy: Tensor) -> Tensor:
    return tensor.to(copy.device).ne(copy).any()


class Gradients:
    """Which gradients the weights have. It keeps none alive, since a step may free them early."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._marks: list[tuple[Tensor, Any, int | None]] = [
            (weight, None, None)
            if (gradient := weight.grad) is None
            else (weight, weakref.ref(gradient), compat.version_of(gradient))
            for weight in weights
        ]

    def touched(self) -> list[tuple[Tensor, bool]]:
        """Each weight whose gradient has changed since, and whether that was in place."""
        found = []
        for weight, before, version in self._marks:
            gradient = weight.grad
            if gradient is None or before is None or before() is not gradient:
                found += [(weight, False)] if gradient is not None or before is not None else []
            elif compat.version_of(gradient) != version:
                found.append((weight, True))
        return found

    def clear_touched(self) -> bool:
        """As ``zero_grad`` would have left them. Says whether there were any."""
        touched = self.touched()
        for weight, is_in_place in touched:
            if is_in_place and weight.grad is not None:
                weight.grad.detach().zero_()
            else:
                weight.grad = None
        return bool(touched)
