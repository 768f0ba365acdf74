"""Lets a guide go on after a false claim, so that one build shows all of them."""

import ast
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.display import display

from edgewise import ClaimError
from edgewise_site.claim_rules import claim_function

# Where a notebook keeps a false claim's line and message, in the metadata of an output.
FALSE_CLAIM_KEY = "edgewise_false_claim"
_NAME = "_going_on"


def install(shell: Any) -> None:
    shell.push({_NAME: _going_on}, interactive=False)
    shell.ast_transformers.append(_GuardClaims())


@contextmanager
def _going_on(line: int) -> Iterator[None]:
    try:
        yield
    except ClaimError as error:
        # It names a temporary file of the kernel; the page's line replaces that.
        fault = [line, re.sub(r"\n  at: .*", "", str(error))]
        display({"text/plain": ""}, metadata={FALSE_CLAIM_KEY: fault}, raw=True)


class _GuardClaims(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Module() | ast.For() | ast.If():
                return self.generic_visit(node)
            case ast.Expr(call) | ast.With([ast.withitem(call)]) if claim_function(call):
                guard = ast.Call(ast.Name(_NAME, ast.Load()), [ast.Constant(call.lineno)], [])
                return ast.copy_location(ast.With([ast.withitem(guard)], [node]), node)
        return node
