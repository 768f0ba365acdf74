"""Reads the source of the call that made a claim, to show the check and what it saw."""

import ast
import dis
import inspect
import textwrap
from dataclasses import dataclass
from types import FrameType

from edgewise._core.location import source_of


@dataclass(frozen=True)
class CallSite:
    frame: FrameType
    lineno: int
    # Empty where Python keeps no source, as at its plain prompt.
    source: str

    @property
    def location(self) -> str:
        return f"{self.frame.f_code.co_filename}:{self.lineno}"

    def argument(self, position: int, name: str) -> str:
        """The source of one argument of the call."""
        if not self.source:
            return ""
        call = ast.parse(self.source, mode="eval").body
        if not isinstance(call, ast.Call):
            return ""
        by_name = [keyword.value for keyword in call.keywords if keyword.arg == name]
        found = call.args[position : position + 1] + by_name
        segment = ast.get_source_segment(self.source, found[0], padded=True) if found else None
        return textwrap.dedent(segment or "")

    def values_in(self, expression: str) -> dict[str, str]:
        """The variables that `expression` reads, leaving out modules and functions."""
        scope = {**self.frame.f_globals, **self.frame.f_locals}
        nodes = ast.walk(ast.parse(f"({expression}\n)"))
        names = [node.id for node in nodes if isinstance(node, ast.Name) and node.id in scope]
        return {
            name: repr(scope[name])
            for name in names
            if not inspect.ismodule(scope[name]) and not callable(scope[name])
        }


def call_site() -> CallSite:
    """Where the function that calls this one was itself called."""
    caller = inspect.stack(context=0)[2]
    source = source_of(caller.filename, caller.positions or dis.Positions(), caller.frame.f_globals)
    return CallSite(caller.frame, caller.lineno, source)
