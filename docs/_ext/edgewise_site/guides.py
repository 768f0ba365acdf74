"""Runs the MyST pages through myst-nb, and turns any fault into an error at the page's line."""

import json
import os
import re
import sys
from pathlib import Path

import nbformat
from docutils import nodes
from myst_nb.core.execute.base import ExecutionError
from myst_nb.core.read import is_myst_markdown_notebook, read_myst_markdown_notebook
from myst_nb.sphinx_ import Parser
from myst_parser.parsers.sphinx_ import MystParser
from nbclient.exceptions import CellExecutionError
from sphinx.application import Sphinx
from sphinx.config import Config

from edgewise._output import CLAIM_KEY
from edgewise_site import verification
from edgewise_site.cell_rules import Cell, check_cell, check_front_matter, code_cells
from edgewise_site.claim_rules import check_claims
from edgewise_site.failure import PageError, fail


def setup(app: Sphinx) -> None:
    class CheckedParser(Parser):
        def parse(self, inputstring: str, document: nodes.document) -> None:
            path = Path(app.env.doc2path(app.env.docname))
            try:
                _run_page(app, path, inputstring, document)
            except PageError as error:
                fail(app, path, error.line, str(error))
                _leave_placeholder(document, path)

    app.add_source_parser(CheckedParser, override=True)
    app.connect("config-inited", _configure, priority=20)
    app.connect("builder-inited", _install_kernel)


def _configure(app: Sphinx, config: Config) -> None:
    # "cache" would serve old results, and "inline" skips a trailing hidden cell.
    config.nb_execution_mode = "force"
    config.nb_execution_raise_on_error = True
    config.nb_execution_allow_errors = False
    config.nb_execution_in_temp = True
    config.nb_execution_excludepatterns = [
        path.as_posix()
        for path in app.srcdir.rglob("*.md")
        if not verification.is_selected(config, path)
    ]


def _install_kernel(app: Sphinx) -> None:
    """Put a python3 kernel for this very interpreter ahead of any that the user has."""
    home = Path(app.doctreedir) / "jupyter"
    command = [sys.executable, "-m", "edgewise_site.kernel", app.config.edgewise_device]
    import_paths = [Path(app.confdir) / "src", Path(__file__).parents[1]]
    spec = {
        "argv": [*command, "-f", "{connection_file}"],
        "display_name": "Python 3",
        "language": "python",
        "env": {
            "IPYTHONDIR": str(home / "ipython"),
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",
            "PYTHONPATH": os.pathsep.join([*map(str, import_paths), os.getenv("PYTHONPATH", "")]),
        },
    }
    folder = home / "kernels" / "python3"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kernel.json").write_text(json.dumps(spec), encoding="utf-8")
    os.environ["JUPYTER_PATH"] = str(home)


def _run_page(app: Sphinx, path: Path, text: str, document: nodes.document) -> None:
    if path.suffix != ".md":
        raise PageError(1, "write pages as MyST Markdown, not as notebooks")
    if not is_myst_markdown_notebook(text):
        Parser().parse(text, document)
        return
    notebook = read_myst_markdown_notebook(text, add_source_map=True, path=path)
    check_front_matter(notebook)
    cells = list(code_cells(notebook, text))
    for cell in cells:
        check_cell(cell)
    try:
        Parser().parse(text, document)
    except ExecutionError as error:
        raise _located(error.__cause__, cells) from None
    if verification.is_selected(app.config, path):
        saved = Path(app.env.mystnb_config.output_folder, f"{app.env.docname}.ipynb")  # type: ignore[attr-defined]
        executed = code_cells(nbformat.read(saved, as_version=4), text)
        verification.record(app, path, [c for cell in executed for c in _claims_of(cell)])


def _claims_of(cell: Cell) -> list[verification.ClaimRecord]:
    claims = []
    for output in cell.node.outputs:
        # myst-nb's own setting for this does not look at hidden cells.
        if output.get("name") == "stderr":
            raise PageError(cell.first_line, f"the cell wrote to stderr: {output.text}")
        if output.output_type == "error":
            raise PageError(cell.first_line, f"the cell showed {output.ename}: {output.evalue}")
        if CLAIM_KEY in output.get("metadata", {}):
            claims.append(dict(output.metadata[CLAIM_KEY]))
    if claims and {"remove-cell", "remove-output"} & set(cell.node.metadata.get("tags", ())):
        raise PageError(cell.first_line, "a claim must be visible: use the tag remove-input")
    check_claims(cell.node.source, [claim["line"] for claim in claims], cell.first_line)
    return [{**claim, "line": cell.page_line(claim["line"])} for claim in claims]


def _located(error: BaseException | None, cells: list[Cell]) -> PageError:
    """The failure of a cell, at the innermost line of the page in its traceback."""
    report = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    last_traceback = report.rpartition("Traceback (most recent call last)")[2]
    frames = re.findall(r"^Cell In\[(\d+)\], line (\d+)", last_traceback, re.MULTILINE)
    if not frames or not isinstance(error, CellExecutionError):
        # A timeout has no traceback, but quotes the start of its cell.
        quoted = [c for c in cells if all(s in report for s in c.node.source.splitlines()[:3])]
        return PageError(quoted[0].first_line if quoted else 1, report)
    *callers, line = (cells[int(number) - 1].page_line(int(at)) for number, at in frames)
    # A claim names a temporary file of the kernel; the page's line replaces that.
    message = re.sub(r"\n  at: .*", "", f"{error.ename}: {error.evalue}")
    trail = "".join(f"\n  called from line {caller}" for caller in reversed(callers))
    return PageError(line, message.removeprefix("ClaimError: ") + trail)


def _leave_placeholder(document: nodes.document, path: Path) -> None:
    """Keep the rest of the build going, so that one run reports every broken page."""
    document.attributes.pop("nb_renderer", None)
    if not document.children:
        MystParser().parse(f"# {path.stem} failed its checks", document)
