"""Places in the user's code, as reports show them."""

import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

# The first and last line, and the first and last column.
Span = tuple[int | None, int | None, int | None, int | None]

_LIBRARIES = ("jax", "jaxlib", "torch", "numpy", "edgewise")
_INSTALLED = re.compile(r".*[\\/](?:site|dist)-packages[\\/]")


@dataclass(frozen=True)
class Location:
    """A line of source code, given by its `filename` and `lineno`."""

    filename: str
    lineno: int

    @property
    def source(self) -> str:
        """The text of the line, or nothing where Python keeps no source."""
        return linecache.getline(self.filename, self.lineno).strip()

    def __str__(self) -> str:
        return f"{_short_name(self.filename)}:{self.lineno}: {self.source}".removesuffix(": ")


@cache
def is_users(filename: str) -> bool:
    """Whether a file is outside Python's own library, the frameworks, NumPy and edgewise."""
    path = Path(filename)
    if any(map(path.is_relative_to, _library_folders())) or filename.startswith("<frozen"):
        return False
    return is_installed(filename) or not path.is_relative_to(_standard_library())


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


def definition(filename: str, first_line: int) -> Location:
    """The line that names a function, given its first line, which may be a decorator."""
    while Location(filename, first_line).source.startswith("@"):
        first_line += 1
    return Location(filename, first_line)


def _library_folders() -> Iterator[str]:
    for name in _LIBRARIES:
        yield from getattr(sys.modules.get(name), "__path__", ())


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
