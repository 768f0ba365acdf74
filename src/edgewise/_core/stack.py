"""Call stacks, kept raw while a program runs and turned into lines only for a finding."""

import ast
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import NamedTuple

from edgewise._core.location import Location, Span, is_users, source_of


class Frame(NamedTuple):
    code: CodeType
    # The offset of the instruction that is running.
    offset: int

    @property
    def span(self) -> Span:
        """Of the expression that is being evaluated."""
        return _span(self.code, self.code.co_filename, self.offset)

    @property
    def syntax(self) -> ast.stmt | None:
        """That expression, where its source can be read."""
        text = source_of(self.code.co_filename, self.span)
        if not text:
            return None
        for candidate in (f"({text}\n)", text):
            with suppress(SyntaxError, IndexError):
                return ast.parse(candidate).body[0]
        return None

    @property
    def location(self) -> Location:
        return Location(self.code.co_filename, self.span[0] or self.code.co_firstlineno)


@lru_cache(4096)
def _span(code: CodeType, filename: str, offset: int) -> Span:
    # The name is part of the key, since equal code in two files compares equal.
    return next(islice(code.co_positions(), max(offset, 0) // 2, None))


def live_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_frames(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """Innermost first. Those outside the diagnostic count only if there are none inside it."""
    found: list[Frame] = []
    for frame in frames:
        if is_users(frame.code.co_filename):
            found.append(frame)
        elif found and frame.code.co_name == "invoke" and "edgewise" in frame.code.co_filename:
            break
    return tuple(found)


@dataclass(frozen=True)
class Site:
    """Where an operation ran."""

    op: str
    frames: tuple[Frame, ...]
    # The path of the module, or JAX's named scopes.
    module: str = ""
    # The step of each loop around it, outermost first.
    steps: tuple[int, ...] = ()

    @property
    def lines(self) -> tuple[Location, ...]:
        lines = [frame.location for frame in self.frames] or [Location("<unknown>", 0)]
        # A comprehension or a lambda is a frame of its own, on the line of its caller.
        return tuple(dict.fromkeys(lines))
