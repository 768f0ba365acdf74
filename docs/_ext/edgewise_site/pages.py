"""Which sources must run."""

from pathlib import Path


def that_run(docs: Path) -> list[Path]:
    """Every guide and example, and the reference pages that are notebooks."""
    guides = [path for path in docs.glob("guides/**/*.md") if path.stem != "index"]
    tables = [path for path in docs.glob("reference/*.md") if _is_notebook(path.read_bytes())]
    return sorted([*guides, *tables, *docs.glob("examples/**/*.py")])


def _is_notebook(page: bytes) -> bool:
    return page.startswith(b"---") and b"{code-cell}" in page
