"""Digests that tell whether a claim, or the library, is still what a record checked."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from edgewise_site.claim_rules import claim_function
from edgewise_site.records import digest


class _Statement(NamedTuple):
    lines: range
    # Text, since syntax trees differ between versions of Python.
    source: str
    node: ast.stmt


def library_fingerprint(root: Path) -> str:
    package = root / "src" / "edgewise"
    sources = package.rglob("*.py")
    return digest({p.relative_to(package).as_posix(): p.read_text("utf-8") for p in sources})


def with_fingerprints(
    claims: Sequence[dict[str, Any]], blocks: Sequence[tuple[int, str]]
) -> list[dict[str, Any]]:
    """`blocks` is all the code of the page, each part with the number of its first line."""
    statements = list(_statements(blocks))
    return [{**c, "fingerprint": digest(_code_behind(c["line"], statements))} for c in claims]


def _statements(blocks: Sequence[tuple[int, str]]) -> Iterator[_Statement]:
    for first_line, code in blocks:
        lines = code.split("\n")
        for node in ast.parse(code).body:
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]) - 1
            end = node.end_lineno or node.lineno
            span = range(first_line + start, first_line + end)
            yield _Statement(span, "\n".join(lines[start:end]), node)


def _code_behind(line: int, statements: list[_Statement]) -> list[str]:
    """The statement with the claim, and all that ran before it, since its check reads that."""
    own = next(statement for statement in statements if line in statement.lines)
    # A claim in a function depends on its callers, which come later.
    is_deferred = isinstance(own.node, ast.FunctionDef | ast.ClassDef)
    ran = [s for s in statements if is_deferred or s.lines.start <= line]
    return [s.source for s in ran if line in s.lines or not _only_speaks(s.node)]


def _only_speaks(node: ast.stmt) -> bool:
    """Whether it is a docstring or another claim."""
    return isinstance(node, ast.Expr) and (
        isinstance(node.value, ast.Constant) or claim_function(node.value) == "claim"
    )
