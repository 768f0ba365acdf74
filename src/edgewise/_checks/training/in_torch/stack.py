"""What the Python stack says about the op that is running."""

import sys
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from torch import nn

from edgewise._backends.torch import compat
from edgewise._core.location import Frame, is_in_package, is_users


class Stack(NamedTuple):
    # Those of the user's code, innermost first.
    frames: tuple[Frame, ...]
    outermost_module: nn.Module | None
    # The innermost function of ``torch.nn.functional``, or else ``checkpoint`` within one.
    function: str
    is_in_recurrent_layer: bool
    # Of inductor's code, only the calls of library kernels come by, and not the fused ones.
    is_compiled: bool


@cache
def _part_of(filename: str) -> str:
    if is_in_package(filename, "torch"):
        return "/".join(Path(filename).parts[-2:])
    return "user" if is_users(filename) else ""


def current_stack() -> Stack:
    """It runs for every op, so it looks at each frame only once."""
    frames, call, function = [], None, ""
    is_recurrent = is_compiled = False
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        part = _part_of(code.co_filename)
        if part == "user":
            frames.append(Frame(code, frame.f_lasti))
        elif code is compat.MODULE_CALL:
            call = frame
        elif part == "nn/functional.py":
            function = function or code.co_name
        elif part == "utils/checkpoint.py":
            function = function or "checkpoint"
        elif part == "modules/rnn.py":
            is_recurrent = True
        elif part == "_inductor/output_code.py":
            is_compiled = True
        elif code.co_name == "_run_script":
            break
        frame = frame.f_back
    module = compat.unwrapped(call.f_locals["self"]) if call else None
    return Stack(tuple(frames), module, function, is_recurrent, is_compiled)
