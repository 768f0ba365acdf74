"""Tables and source listings that read well in a terminal, in a notebook and on the site."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from edgewise._core.notebook import inline_html, show

__all__ = ["show_source", "show_table"]


def show_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Show `rows` under `header`. Backticks mark code; everything else is shown as written.

    >>> from edgewise import show_table
    >>> show_table(["n", "square"], [(n, n * n) for n in (3, 12)])
    n   square
    3   9
    12  144
    """
    table = [[str(cell) for cell in row] for row in (header, *rows)]
    for index, row in enumerate(table[1:]):
        if len(row) != len(header):
            raise ValueError(f"row {index} has {len(row)} cells, but the header has {len(header)}")
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    plain = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    head = _html_row(table[0], "th")
    body = "".join(_html_row(row, "td") for row in table[1:])
    markup = f'<table class="table"><thead>{head}</thead><tbody>{body}</tbody></table>'
    show({"text/plain": plain, "text/html": markup})


def show_source(*definitions: Any) -> None:
    """Show the source of functions or classes, without their docstrings.

    >>> from edgewise import show_source
    >>> show_source(show_source)  # doctest: +ELLIPSIS
    def show_source(*definitions: Any) -> None:
        code = ...
    """
    code = "\n\n\n".join(_without_docstrings(inspect.getsource(item)) for item in definitions)
    # A fence must be longer than any run of backticks inside it.
    fence = "```" + max(re.findall("`+", code), key=len, default="")
    show({"text/plain": code, "text/markdown": f"{fence}python\n{code}\n{fence}"})


def _html_row(cells: list[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{inline_html(cell)}</{tag}>" for cell in cells) + "</tr>"


def _without_docstrings(source: str) -> str:
    source = textwrap.dedent(source)
    lines = source.splitlines()
    dropped: set[int] = set()
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            continue
        if ast.get_docstring(node) and len(node.body) > 1:
            first, last = node.body[0].lineno, node.body[0].end_lineno or 0
            dropped.update(range(first - 1, last + (not lines[last].strip())))
    return "\n".join(line for index, line in enumerate(lines) if index not in dropped)
