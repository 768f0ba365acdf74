"""Knows where a PyTorch operation was called from, also while its derivative runs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import takewhile
from typing import Any

import torch

from edgewise._backends.torch.world import short_path
from edgewise._core.call import Call
from edgewise._core.stack import Frame, Site, live_frames, users_frames

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_ENGINE = torch.autograd.graph._engine_run_backward.__code__

# The raw frames, innermost first, and the innermost module among them.
Stack = tuple[Sequence[Frame], Any]


def in_this_thread() -> AbstractContextManager[object]:
    """A GPU's backward pass has a thread of its own, with another stack and other node numbers."""
    return torch.autograd.set_multithreading_enabled(False)


class Sites:
    def __init__(self, call: Call) -> None:
        self._paths = {
            id(place.item): short_path(place.path)
            for place in call.reached
            if isinstance(place.item, torch.nn.Module)
        }
        # By the sequence number of the autograd node that was made there.
        self._forward: dict[int, Stack] = {}

    def note_forward(self) -> None:
        """Call this from inside each operation. Autograd has by then made its node."""
        number = torch._C._autograd._get_sequence_nr() - 1
        if number not in self._forward:
            self._forward[number] = _stack()

    def here(self, op: str) -> Site:
        frames, module = _stack()
        node = torch._C._current_autograd_node()
        if node is not None and (forward := self._forward.get(node._sequence_nr())):
            rule = users_frames(list(takewhile(lambda frame: frame.code is not _ENGINE, frames)))
            # A built-in derivative has no line of its own, and is named after its node.
            frames, module = (*rule, *forward[0]), forward[1]
            op = op if rule else node.name()
        path = self._paths.get(id(module), type(module).__name__) if module is not None else ""
        return Site(op, users_frames(frames), path)


def _stack() -> Stack:
    frames, module = [], None
    for frame in live_frames():
        frames.append(Frame(frame.f_code, frame.f_lasti))
        if module is None and frame.f_code is _MODULE_CALL:
            module = frame.f_locals["self"]
    return frames, module
