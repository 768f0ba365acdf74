"""Records are saved by one build, and read by later ones."""

import json
import shutil
from pathlib import Path

import pytest

from edgewise_site import records, where_held

FORMAT_1 = Path(__file__).with_name("record-format-1.json")
GUIDE = """
```{code-cell}
import os
from edgewise import claim
size = len(os.environ["PLACE"])
claim(f"The size is <b>{size}</b>.", size > 0)
claim("Reworded later.", size > 1)
claim("Rechecked later.", size > 2)
claim("Only there.", size == 5, environment="THERE")
claim("Nowhere.", size == 0, versions="numpy<1")
```
"""
VIEWS = ["gpu", "builds", "pages", "nowhere"]


@pytest.fixture(scope="module")
def first(shared_site):
    shared_site.guide("guide", GUIDE)
    views = "".join(f"```{{verified}} {view}\n```\n\n" for view in VIEWS)
    shared_site.write("docs/reference/verified.md", f"# Verified\n\n{views}")
    shared_site.configure("suppress_warnings = ['toc.not_included']")
    build = shared_site.sphinx(PLACE="there", THERE="1")
    assert build.status == 0, build.log
    return build.run, build.page("reference/verified").get_text()


@pytest.fixture(scope="module")
def later(shared_site, first):
    """A build of an edited page and library, with one record from before and one from after."""
    run, folder = first[0], shared_site.root / records.FOLDER
    records.save({**run, "device": "gpu", "device_name": "<i>Model</i>"}, folder)
    shared_site.guide("guide", GUIDE.replace("Reworded", "Changed").replace("> 2", "> 3"))
    shared_site.write("src/edgewise/new.py", "")
    records.save(shared_site.sphinx(PLACE="here").run, folder)
    build = shared_site.sphinx(PLACE="here")
    assert build.status == 0, build.log
    return build


def test_without_a_gpu_record_the_site_says_so(first):
    assert "Nothing on this site has been run on a GPU" in first[1]


def test_a_record_counts_only_for_claims_that_are_unchanged(later):
    _, recent, old = later.runs
    assert [(c["text"], c["status"]) for c in old["claims"]] == [
        ("The size is <b>5</b>.", "held"),
        ("Only there.", "held"),
        ("Nowhere.", "not run"),
    ]
    assert {claim["page"] for claim in old["claims"]} == {"guides/guide"}
    assert (old["left_out"], old["library_changed"]) == (2, True)
    assert (recent["left_out"], recent["library_changed"]) == (0, False)


def test_each_claim_says_where_it_held(later):
    size, changed, _, only_there, nowhere = later.page("guides/guide").select(".claim")
    here, there = (item.get_text() for item in size.select(".where-held li"))
    assert here.startswith("Held on CPU")
    assert there.startswith("Held on GPU (<i>Model</i>)")
    assert there.endswith("(the library has changed since). There it read: The size is <b>5</b>.")
    assert len(changed.select(".where-held li")) == 1
    assert "held in another build" in only_there.summary.get_text()
    assert "held in another build" not in nowhere.summary.get_text()


def test_the_summary_page_counts_what_still_holds(later):
    summary = later.page("reference/verified").article
    assert "Of the 5 claims on this site, 2 have held on a GPU (<i>Model</i>)" in summary.get_text()
    builds, pages = (
        [[cell.get_text() for cell in row.select("td")[1:]] for row in table.select("tbody tr")]
        for table in summary.select("table")
    )
    assert builds == [["3", "2", "0"], ["3", "2", "0"], ["2", "1", "2"]]
    assert pages == [["5", "3", "3", "2"]]
    assert [item.contents[0] for item in summary.select("li")] == ["Nowhere. "]


@pytest.mark.parametrize(
    ("statuses", "shown"),
    [(["held", "held", "not run"], "2"), (["not run"], "not run"), ([], "edited since")],
)
def test_a_page_on_which_nothing_held_in_a_record_shows_why(statuses, shown):
    claims = [{"page": "guide", "status": status} for status in statuses]
    run = {"claims": [*claims, {"page": "another", "status": "held"}]}
    assert where_held._held_on("guide", run) == shown


def test_only_a_build_in_which_everything_held_is_recorded(site):
    site.guide("guide", GUIDE.replace('os.environ["PLACE"]', '"here"'))
    site.write("README.md", ">>> 1 + 1\n3\n")
    failed = site.whole("--record")
    assert failed.status != 0
    assert "The doctests failed" in failed.log
    assert (failed.site / "guides/guide.html").exists()
    assert not (failed.site / "verification.json").exists()
    assert not (site.root / records.FOLDER).exists()

    site.write("README.md", ">>> 1 + 1\n2\n")
    run = site.whole("--record").run
    saved = records.load(site.root / records.FOLDER / records.file_name(run))
    assert [claim["id"] for claim in saved["claims"]] == [claim["id"] for claim in run["claims"]]


def test_a_partial_build_is_not_recorded(site):
    site.guide("guide", GUIDE)
    build = site.only("guide", "--record")
    assert build.status != 0
    assert "not allowed with" in build.log
    assert not (site.root / records.FOLDER).exists()


def test_a_record_of_format_1_opens_whole():
    stored = json.loads(FORMAT_1.read_text())
    del stored["format"], stored["checksum"]
    assert stored.items() <= records.load(FORMAT_1).items()


def test_a_new_record_replaces_only_that_of_the_same_stack(tmp_path):
    run = records.load(FORMAT_1)
    newer = {**run, "date": "2030-01-01"}
    for each in (run, newer, {**run, "versions": {**run["versions"], "jax": "9.0"}}):
        records.save(each, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert records.load(tmp_path / records.file_name(run)) == newer


DAMAGE = {
    "empty": (lambda text: "", "not JSON"),
    "conflict": (lambda text: f"<<<<<<< HEAD\n{text}", "not JSON"),
    "list": (lambda text: f"[{text}]", "no 'format'"),
    "future": (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2"),
    "field": (lambda text: text.replace('"library"', '"lib"'), "no 'library'"),
    "claim": (lambda text: text.replace('"status"', '"state"'), "claim 1 has no 'status'"),
    "device": (lambda text: text.replace('"cpu"', '"gpu"'), "checksum"),
    "status": (lambda text: text.replace('"not run"', '"held"'), "checksum"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named(kind, tmp_path):
    damage, message = DAMAGE[kind]
    path = Path(shutil.copy(FORMAT_1, tmp_path))
    path.write_text(damage(path.read_text()))
    with pytest.raises(records.RecordError, match=message):
        records.load(path)
