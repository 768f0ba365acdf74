"""Checks on the real site's sources that its build does not make."""

from pathlib import Path

import pytest

from edgewise_site import records
from tools.mutants import MUTANTS, copy_of_project, plant

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_still_fits_the_sources(name):
    with copy_of_project() as project:
        plant(MUTANTS[name], project)
        for path, _, _ in MUTANTS[name].edits:
            assert (project / path).read_text() != (ROOT / path).read_text()


def test_the_readme_says_whether_a_gpu_has_a_record():
    devices = {records.load(path)["device"] for path in (ROOT / records.FOLDER).glob("*.json")}
    readme = " ".join((ROOT / "README.md").read_text().split())
    assert ("Nothing has been run on a GPU" in readme) == ("gpu" not in devices)


def test_the_readme_and_the_front_page_lead_to_every_guide():
    readme, front = ((ROOT / name).read_text() for name in ("README.md", "docs/index.md"))
    for name in {path.stem for path in ROOT.glob("docs/guides/*.md")} - {"index"}:
        assert f"(docs/guides/{name}.md)" in readme
        assert f":link: guides/{name}\n" in front
