"""Finds the prints that a call reaches, and takes them out of the functions that hold them.

torch.compile reads bytecode, so a print is gone only if it is gone from there. Its own switch for
ignoring prints still evaluates their arguments, and cannot tell one print from another.
"""

import ast
import builtins
import gc
import linecache
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any, Literal

from edgewise._core.bytecode import nested
from edgewise._core.guards import patched
from edgewise._core.location import Location, Site, current_stack, is_users, users_frames

# What becomes of a print: it goes, or it stays without its arguments.
Edit = Literal["remove", "empty"]


def find_prints(run: Callable[[], Any]) -> tuple[Any, list[Site], set[str]]:
    """What `run` returns, the lines that print in it, and the user's files that led to them."""
    lines: dict[Location, Site] = {}
    files: set[str] = set()

    def record(_: object, *args: Any, **kwargs: Any) -> None:
        _, _, caller, *outer = current_stack()
        if is_users(caller.code.co_filename):
            lines.setdefault(caller.location, Site("print", (caller,)))
            files.update(frame.code.co_filename for frame in users_frames([caller, *outer]))

    with patched(builtins, "print", record):
        return run(), list(lines.values()), files


def can_edit(line: Location) -> bool:
    calls = (node for node in ast.walk(_parsed(line.filename)) if isinstance(node, ast.Call))
    if not any(_is_print(call) and call.lineno == line.lineno for call in calls):
        return False
    # After gc.freeze(), the collector no longer lists the function that holds the print.
    codes = (code for found in _functions_in({line.filename}) for code in nested(found.__code__))
    return any(lineno == line.lineno for code in codes for *_, lineno in code.co_lines())


def _functions_in(files: set[str]) -> list[FunctionType]:
    functions = (item for item in gc.get_objects() if type(item) is FunctionType)
    return [function for function in functions if function.__code__.co_filename in files]


@contextmanager
def edited(files: set[str], edits: Mapping[Location, Edit]) -> Iterator[None]:
    """Gives every function in `files` new code, on which torch.compile has cached nothing."""
    codes: dict[tuple[str, str, int], list[CodeType]] = {}
    for filename in files:
        own = {line.lineno: edit for line, edit in edits.items() if line.filename == filename}
        tree = ast.fix_missing_locations(_Editor(own).visit(_parsed(filename)))
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        for code in nested(compile(tree, filename, "exec", flags, dont_inherit=True)):
            codes.setdefault(_key(code), []).append(code)
    originals = [(function, function.__code__) for function in _functions_in(files)]
    try:
        for function, old in originals:
            # Lambdas on one line share a key, and differ in what they read.
            alike = [new for new in codes.get(_key(old), ()) if new.co_freevars == old.co_freevars]
            alike.sort(key=lambda new: not _columns(new) <= _columns(old))
            function.__code__ = alike[0] if alike else old
        yield
    finally:
        for function, old in originals:
            function.__code__ = old


class _Editor(ast.NodeTransformer):
    def __init__(self, edits: dict[int, Edit]) -> None:
        self.edits = edits

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not _is_print(node) or node.lineno not in self.edits:
            return self.generic_visit(node)
        is_emptied = self.edits[node.lineno] == "empty"
        instead = ast.Call(node.func, [], []) if is_emptied else ast.Constant(None)
        # Python drops the dead branch, but keeps the variables that it closes over.
        return ast.copy_location(ast.IfExp(ast.Constant(False), node, instead), node)


def _is_print(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("print", "builtins.print")


def _parsed(filename: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(filename)))


def _key(code: CodeType) -> tuple[str, str, int]:
    return code.co_filename, code.co_qualname, code.co_firstlineno


def _columns(code: CodeType) -> set[Any]:
    return set(code.co_positions())
