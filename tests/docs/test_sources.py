"""Checks on the real site's sources that its build does not make."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tools.mutants import MUTANTS, copy_of_project, plant

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda p: p.stem)
def test_an_example_runs_alone_when_copied(path, tmp_path):
    shutil.copy(path, tmp_path)
    result = subprocess.run(
        [sys.executable, path.name],
        cwd=tmp_path,
        env={**os.environ, "MPLBACKEND": "agg", "PYTHONPATH": str(ROOT / "src")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    claims = re.findall(r"^(?:ew\.)?claim\(", path.read_text(), re.MULTILINE)
    assert len(result.stdout.splitlines()) >= len(claims) > 0


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_still_fits_the_sources(name):
    with copy_of_project() as project:
        plant(MUTANTS[name], project)
        for path, _, _ in MUTANTS[name].edits:
            assert (project / path).read_text() != (ROOT / path).read_text()
