"""Places in the user's code, as reports show them.

A call stack is kept raw while a program runs, and is turned into lines only for a finding.
"""

import ast
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from edgewise._core.bytecode import cached_by_code

# The first and last line, and the first and last column.
Span = tuple[int | None, int | None, int | None, int | None]

_LIBRARIES = ("jax", "jaxlib", "torch", "numpy", "edgewise")
_WHERE_A_RUN_STARTS = ("Journal.execute", "Journal.invoke", "_run_script")
_INSTALLED = re.compile(r".*[\\/](?:site|dist)-packages[\\/]")


@dataclass(frozen=True)
class Location:
    """A line of source code.

    Attributes:
        filename: The name of the file, as it appears in a traceback.
        lineno: The line number, counted from 1.
    """

    filename: str
    lineno: int

    @property
    def source(self) -> str:
        """The text of the line, or an empty string if the source is not available."""
        return linecache.getline(self.filename, self.lineno).strip()

    def __str__(self) -> str:
        return f"{short_place(self)}: {self.source}".removesuffix(": ")


@dataclass(frozen=True)
class SavedLine(Location):
    """A line whose file may be on another machine, or may have changed since.

    Attributes:
        text: As it read when it ran.
    """

    text: str

    @property
    def source(self) -> str:
        return self.text


def short_place(location: Location) -> str:
    """The file and the line's number, for the middle of a sentence."""
    return f"{_short_name(location.filename)}:{location.lineno}"


@cache
def is_users(filename: str) -> bool:
    """Whether a file is outside Python's own library, the frameworks, NumPy and edgewise."""
    path = Path(filename)
    if any(map(path.is_relative_to, _library_folders())) or filename.startswith("<frozen"):
        return False
    return is_installed(filename) or not path.is_relative_to(_standard_library())


def is_own(filename: str) -> bool:
    """Whether the user wrote a file. Unlike `is_users`, this excludes installed packages."""
    return is_users(filename) and not is_installed(filename)


def is_in_package(filename: str, package: str) -> bool:
    return any(map(filename.startswith, _folders_of(package)))


def is_frameworks(module_name: object) -> bool:
    """Whether a module belongs to JAX, PyTorch, NumPy or edgewise."""
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_library(module_name: object) -> bool:
    """The opposite of `is_users`, for a module that is known by its name."""
    package = str(module_name).partition(".")[0]
    if package in _LIBRARIES:
        return True
    # The user's own module may be called `profile` or `code`.
    filename = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names and not (filename and is_users(filename))


def source_of(filename: str, span: Span, module_globals: dict[str, Any] | None = None) -> str:
    """The text of an expression, or nothing where Python keeps no source."""
    first, last, start, end = span
    lines = linecache.getlines(filename, module_globals)[first - 1 : last] if first else []
    if not lines or start is None:
        return ""
    # Columns count bytes of UTF-8.
    spanned = [line.encode() for line in lines]
    spanned[-1] = spanned[-1][:end]
    return b"".join(spanned)[start:].decode()


def is_installed(filename: str) -> bool:
    return _INSTALLED.match(filename) is not None


def package_of(filename: str) -> str:
    """The name under which the installed package with this file is imported, or nothing."""
    inside = _INSTALLED.sub("", filename) if is_installed(filename) else ""
    return re.split(r"[\\/.]", inside)[0]


def definition(filename: str, first_line: int) -> Location:
    """The line that names a function, given its first line, which may be a decorator."""
    while Location(filename, first_line).source.startswith("@"):
        first_line += 1
    return Location(filename, first_line)


class Frame(NamedTuple):
    code: CodeType
    # The offset of the instruction that is running.
    offset: int

    @property
    def span(self) -> Span:
        """The position of the expression that is being evaluated."""
        return _span(self.code, self.code.co_filename, self.offset)

    @property
    def syntax(self) -> ast.stmt | None:
        """The syntax tree of that expression, or None if its source cannot be read."""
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


@cached_by_code
def _span(code: CodeType, filename: str, offset: int) -> Span:
    # The name is part of the key, since equal code in two files compares equal.
    return next(islice(code.co_positions(), max(offset, 0) // 2, None))


def live_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def current_stack() -> list[Frame]:
    """Where each frame is now, from the caller outward. The live frames move on."""
    frames = traceback.walk_stack(sys._getframe(1))
    return [Frame(frame.f_code, frame.f_lasti) for frame, _ in frames]


def users_frames(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    """The user's frames, innermost first: those within the run, or if it has none, all others."""
    found: list[Frame] = []
    for frame in frames:
        if is_users(frame.code.co_filename):
            found.append(frame)
        elif found and frame.code.co_qualname in _WHERE_A_RUN_STARTS:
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
        lines = [frame.location for frame in self.frames] or [_line_that_asked()]
        # A comprehension or a lambda is a frame of its own, on the line of its caller.
        return tuple(dict.fromkeys(lines))


@dataclass(frozen=True)
class GivenSite(Site):
    """A compiled graph and a saved trace keep the lines of a stack, and no frames."""

    locations: tuple[Location, ...] = ()

    @property
    def lines(self) -> tuple[Location, ...]:
        return self.locations or super().lines


def line_of(site: Site) -> Location:
    """The innermost line of `site`, without the work of finding the others."""
    return site.frames[0].location if site.frames else site.lines[0]


def _line_that_asked() -> Location:
    """A function of JAX that is diagnosed directly has no line of the user's in its trace."""
    for frame in live_frames():
        if is_users(frame.f_code.co_filename):
            return Frame(frame.f_code, frame.f_lasti).location
    return Location("<unknown>", 0)


def _library_folders() -> Iterator[str]:
    for name in _LIBRARIES:
        yield from _folders_of(name)


def _folders_of(package: str) -> list[str]:
    return [folder + os.sep for folder in getattr(sys.modules.get(package), "__path__", ())]


@cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib")


def _short_name(filename: str) -> str:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if shell and (cell := shell.compile.format_code_name(filename)):
        return " ".join(cell)
    path = Path(_INSTALLED.sub("", filename))
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
