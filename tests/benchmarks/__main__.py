"""Run benchmarks and print their tables: ``python -m tests.benchmarks [NAME ...] [OPTIONS]``."""

import argparse
import os
import platform
import sys
from importlib import import_module, metadata
from pathlib import Path

from tests.benchmarks.timing import verdict

RESULTS = Path(__file__).parents[2] / "docs" / "reference" / "results"
QUICK = [
    "gradients",
    "origins",
    "watching",
    "training",
    "gradient_peers",
    "nan_peers",
    "promotion_peers",
    "imports",
]
SLOW = [
    "precision",
    "precision_cases",
    "first_call",
    "divergence",
    "divergence_peers",
    "training_peers",
    "llama",
    "rules",
    "guarantee",
    "opinfo",
]


def as_markdown(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def machine():
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "jax", "numpy"))
    return (
        f"Measured on {os.cpu_count()} {platform.machine()} CPU cores, with Python "
        f"{platform.python_version()}, {versions}.\n"
    )


def rows_with(word, tables):
    return [row for _, rows in tables for row in rows if row[-1].rpartition(" ")[2] == word]


def require_targets(tables):
    if missed := rows_with(verdict(False), tables):
        sys.exit("\n".join(["These targets were missed:", *(" | ".join(row) for row in missed)]))
    if not rows_with(verdict(True), tables):
        sys.exit("--check found no target in these benchmarks.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {QUICK + SLOW}")
    parser.add_argument("--save", action="store_true", help="write the tables that the site shows")
    parser.add_argument("--check", action="store_true", help="fail if a target is missed")
    options = parser.parse_args()
    if unknown := sorted(set(options.names) - {*QUICK, *SLOW}):
        parser.error(f"no benchmark is named {unknown}; try {QUICK + SLOW}")
    measured = []
    for name in options.names or QUICK:
        tables = import_module(f"tests.benchmarks.{name}").run()
        tables = [(header, list(rows)) for header, rows in tables]
        measured += tables
        text = "\n".join([*(as_markdown(*table) for table in tables), machine()])
        print(text, flush=True)
        if options.save:
            RESULTS.mkdir(exist_ok=True)
            (RESULTS / f"{name}.md").write_text(text, encoding="utf-8")
    if options.check:
        require_targets(measured)


if __name__ == "__main__":
    main()
