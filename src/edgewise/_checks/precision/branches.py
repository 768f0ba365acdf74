"""Reads the source for what a program does only in one dtype, or with a number from `finfo`.

The run in float64 shows the program its own dtypes, so it takes the same branches.
"""

import ast
import linecache
import math
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from edgewise._core.dtypes import BFLOAT16
from edgewise._core.location import Frame

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_OF_DTYPES = {"dtype", "finfo"}


class _Dependence(NamedTuple):
    # The lines that run only if a test of a dtype passes, or only if it fails.
    branches: frozenset[int] = frozenset()
    # The lines that read a number which was chosen by a dtype.
    readers: frozenset[int] = frozenset()


def is_in_branch(frame: Frame) -> bool:
    """False for a line that only works out a bound or an epsilon."""
    found = _dependence(frame.code)
    return frame.location.lineno in found.branches - found.readers


def is_dtypes_number(frame: Frame, size: float) -> bool:
    """Whether a dtype chose a constant of this size, which the frame's operation reads."""
    found, line = _dependence(frame.code), frame.location.lineno
    if line in found.branches or line not in found.readers:
        return line in found.branches
    if (syntax := frame.syntax) is None:
        return True
    # A line may have a fixed number beside the dtype's. JAX rounds it, to 16 bits at worst.
    written = (node.value for node in ast.walk(syntax) if isinstance(node, ast.Constant))
    numbers = (value for value in written if isinstance(value, int | float))
    is_written = any(math.isclose(value, size, rel_tol=BFLOAT16.eps) for value in numbers)
    return _tests_dtype(syntax) or not is_written


@lru_cache(1024)
def _dependence(code: CodeType) -> _Dependence:
    if not _OF_DTYPES & set(code.co_names):
        return _Dependence()
    function = _functions_in("".join(linecache.getlines(code.co_filename))).get(code.co_firstlineno)
    nodes = list(ast.walk(function)) if function else []
    branches, chosen = set[int](), set[str]()
    for node in nodes:
        if isinstance(node, ast.If) and _tests_dtype(node.test):
            branches.update(line for part in node.body + node.orelse for line in _lines(part))
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    for node in sorted(assignments, key=lambda each: each.lineno):
        is_literal = node.lineno in branches and not _names(node.value)
        # A method makes an array of the number, as in ``x.clamp(limit)``.
        is_array = isinstance(node.value, ast.Call) and not _asks_dtype(node.value.func)
        is_derived = not is_array and _names(node.value) and _names(node.value) <= chosen
        if is_literal or is_derived or _asks_dtype(node.value):
            chosen.update(*map(_names, node.targets))
    readers = {
        line
        for node in nodes
        if isinstance(node, ast.BinOp | ast.Call | ast.AugAssign)
        if _asks_dtype(node) or _names(node) & chosen
        for line in _lines(node)
    }
    return _Dependence(frozenset(branches), frozenset(readers))


@lru_cache(16)
def _functions_in(source: str) -> dict[int, ast.AST]:
    """By their first line, which may be that of a decorator."""
    try:
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, _FUNCTIONS)]
    except SyntaxError:
        # A notebook's cell may hold magics.
        return {}
    starts = ([*getattr(node, "decorator_list", ()), node][0].lineno for node in nodes)
    return dict(zip(starts, nodes, strict=True))


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _words(node: ast.AST) -> set[str]:
    return _names(node) | {part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute)}


def _tests_dtype(node: ast.AST) -> bool:
    """Whether it compares a dtype with a floating-point one that it names."""
    comparisons = (_words(part) for part in ast.walk(node) if isinstance(part, ast.Compare))
    return any(
        "dtype" in words and any(word == "half" or "float" in word for word in words)
        for words in comparisons
    )


def _asks_dtype(node: ast.AST) -> bool:
    """By `finfo`, by a test, or by looking the dtype up in a table."""
    keys = (part.slice for part in ast.walk(node) if isinstance(part, ast.Subscript))
    is_looked_up = any("dtype" in _words(key) for key in keys)
    return "finfo" in _words(node) or is_looked_up or _tests_dtype(node)
