"""Which sources must run."""

from pathlib import Path


def that_run(docs: Path) -> list[Path]:
    """Every guide and example, and the reference pages that have front matter."""
    guides = [path for path in docs.glob("guides/**/*.md") if path.stem != "index"]
    tables = [path for path in docs.glob("reference/*.md") if path.read_bytes().startswith(b"---")]
    return sorted([*guides, *tables, *docs.glob("examples/**/*.py")])
