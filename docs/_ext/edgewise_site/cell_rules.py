"""What a guide may not contain, because it would let a false page pass."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from nbformat import NotebookNode

from edgewise_site.failure import PageError

FRONT_MATTER = {"file_format", "kernelspec", "source_map"}
TAGS = {"hide-cell", "hide-input", "hide-output", "remove-cell", "remove-input", "remove-output"}
RENDERING_OPTIONS = {"code_prompt_hide", "code_prompt_show", "figure", "image"}


@dataclass(frozen=True)
class Cell:
    node: NotebookNode
    # The page's line number of the first line of code.
    first_line: int

    def page_line(self, cell_line: int) -> int:
        return self.first_line + cell_line - 1


def code_cells(notebook: NotebookNode, page: str) -> Iterator[Cell]:
    lines = page.splitlines()
    for node, fence_line in zip(notebook.cells, notebook.metadata.source_map, strict=True):
        if node.cell_type == "code":
            # Options stand between the fence and the code.
            opening = node.source.partition("\n")[0]
            later = range(fence_line, len(lines))
            yield Cell(node, next((i for i in later if lines[i] == opening), fence_line) + 1)


def check_front_matter(notebook: NotebookNode) -> None:
    if unknown := sorted(set(notebook.metadata) - FRONT_MATTER):
        raise PageError(1, f"front matter {unknown} is refused: it could switch off a check")
    if notebook.metadata.get("kernelspec", {}).get("name") != "python3":
        raise PageError(1, "the kernelspec must be named python3")


def check_cell(cell: Cell) -> None:
    options = cell.node.metadata
    refused = [
        *(set(options) - {"tags", "mystnb"}),
        *(set(options.get("tags", ())) - TAGS),
        *(set(options.get("mystnb", ())) - RENDERING_OPTIONS),
    ]
    if refused:
        advice = "every cell must run. To show an error, use `with raises(...)`"
        raise PageError(cell.first_line, f"{sorted(refused)} is refused: {advice}")
    if not cell.node.source.strip():
        raise PageError(cell.first_line, "the cell is empty")
    try:
        ast.parse(cell.node.source)
    except SyntaxError as error:
        message = f"a cell must be plain Python, since `!` and `%` hide failures: {error.msg}"
        raise PageError(cell.page_line(error.lineno or 1), message) from None
