"""Pages that need a package, in a build that has it and in builds that do not."""

import json

import pytest

from edgewise_site import records
from tests.docs.conftest import cell, needing, tagged

PROJECT = """
[dependency-groups]
docs = ["sphinx", { include-group = "models" }]
models = ["rare_package>=1"]
dev = ["only-for-tests"]
"""
REASON = "needs rare-package, which this build does not have"
CLAIMS = """
claim(f"<b>It</b> is {rare.VALUE:g}.", rare.VALUE == 3)
with raises(ValueError, "invalid"):
    claim(text="Inside.", holds=rare.VALUE > 0)
    int("x")
claim(
    "Twice.",  # as written
    rare.VALUE > 1,
)
claim(
    "Twice.",  # as written
    rare.VALUE > 1,
)
"""
IMPORTS = "import rare\nfrom edgewise import claim, raises"
PAGE = "guides/rare"


def installed(site):
    site.write("packages/rare.py", "VALUE = 3\n")
    site.write("packages/rare_package-1.dist-info/METADATA", "Name: rare-package\nVersion: 1\n")
    return {"PYTHONPATH": str(site.root / "packages")}


@pytest.fixture(scope="module")
def builds(shared_site):
    """One with the package, which leaves a record, and then one without."""
    site = shared_site
    site.use_no_framework()
    site.write("pyproject.toml", PROJECT)
    body = f"Some prose.\n\n{cell(IMPORTS)}\n{tagged('remove-input', CLAIMS)}"
    site.guide("rare", body, needing("[rare-package]"))
    site.guide("common", cell("from edgewise import claim\nn = 1\nclaim('Always.', n == 1)"))
    code = "# sphinx_gallery_needs = ['rare-package']\nimport rare\nplt.plot([1])\n"
    site.example("plot_rare", f"{code}claim('Drawn.', rare.VALUE == 3)")
    with_it = site.sphinx("-W", **installed(site))
    assert with_it.status == 0, with_it.log
    ran = with_it.run
    records.save({**ran, "device_name": "elsewhere"}, site.root / "records")
    without = site.sphinx("-W", EDGEWISE_SKIP_MISSING="1")
    assert without.status == 0, without.log
    return ran, without


def claims_of(run, page):
    return [claim for claim in run["claims"] if claim["page"] == page]


def test_its_claims_are_the_same_ones_and_are_not_run(builds):
    ran, without = builds
    held, unrun = claims_of(ran, PAGE), without.claims_on(PAGE)
    for field in ("id", "fingerprint", "line"):
        assert [claim[field] for claim in unrun] == [claim[field] for claim in held]
    assert {claim["status"] for claim in held} == {"held"}
    assert {(claim["status"], claim["reason"]) for claim in unrun} == {("not run", REASON)}
    texts = ["<b>It</b> is ….", "Inside.", "This raises `ValueError`.", "Twice.", "Twice."]
    assert [claim["text"] for claim in unrun[:5]] == texts


def test_the_page_keeps_its_prose_and_code_and_says_why(builds):
    _, without = builds
    shown = without.page(PAGE).article
    for words in (f"This page was not run. It {REASON}.", "Some prose.", "import rare"):
        assert words in shown.text
    assert "This page ran" not in shown.text
    marks = shown.select(".claim-not-run")
    assert [f"{PAGE}#{mark['id']}" for mark in marks] == [
        claim["id"] for claim in without.claims_on(PAGE)
    ]
    assert marks[0].p.text == "<b>It</b> is …."
    assert all("it held in another build" in mark.summary.text for mark in marks)


def test_other_pages_run_and_a_record_keeps_the_reason(builds, tmp_path):
    _, without = builds
    assert without.runs[1]["left_out"] == 0
    assert "was not run" not in without.page("guides/common").article.text
    path = records.save(without.run, tmp_path)
    assert json.loads(path.read_text())["format"] == 1
    found = {(claim["status"], claim["reason"]) for claim in records.load(path)["claims"]}
    assert found == {("held", ""), ("not run", REASON)}


def test_an_example_is_left_out_in_the_same_way(builds):
    ran, without = builds
    (held,), (unrun,) = (claims_of(run, "gallery/plot_rare") for run in (ran, without.run))
    assert (held["status"], unrun["status"], unrun["reason"]) == ("held", "not run", REASON)
    assert (held["id"], held["fingerprint"]) == (unrun["id"], unrun["fingerprint"])
    page = without.page("gallery/plot_rare").article
    assert f"This page was not run. It {REASON}." in page.text
    assert "Drawn." in page.select_one("div.claim").text


def test_what_would_switch_a_page_off_or_change_its_ids_is_refused(site):
    site.write("pyproject.toml", PROJECT)
    names = {"misspelt": "[rare-pakage]", "elsewhere": "[only-for-tests]", "bare": "rare-package"}
    for name, declared in names.items():
        site.guide(name, cell(IMPORTS + CLAIMS), needing(declared))
    loop = "for n in (1, 2):\n    claim('Again.', n > 0)  # HERE"
    site.guide("loop", cell(f"{IMPORTS}\n{loop}"), needing("[rare-package]"))
    build = site.sphinx(EDGEWISE_SKIP_MISSING="1", **installed(site))
    for name in ("misspelt.md", "elsewhere.md"):
        assert "which is not in the docs group in pyproject.toml" in build.error_at(name, 1)
    assert "must be a list" in build.error_at("bare.md", 1)
    line = site.marked_line("docs/guides/loop.md")
    assert "each claim must run once" in build.error_at("loop.md", line)
