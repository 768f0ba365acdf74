"""Copies the code that a page shows into a file, and runs it."""

import re
import subprocess
import sys

import pytest

from tests.reader.built_site import PAGES_THAT_RAN

# In the order of the page: each block of code, and the test in each mark under a hidden cell.
BLOCKS = """all => all.map((cell) => ({
  code: cell.querySelector(".cell_input pre")?.textContent ?? "",
  shown: [...cell.querySelectorAll(".cell_output :is(.stream pre, .edgewise-report)")]
    .map((output) => output.innerText).join("\\n"),
  tests: [...cell.querySelectorAll(".claim-held pre")].map((test) => test.textContent),
}))"""
# A mark's test gets a copy of the variables, as if the reader had tried it and gone on.
TRY_MARK = "exec(compile(open({0!r}).read(), {0!r}, 'exec'), dict(globals()))"


def run(path):
    command = [sys.executable, path.name]
    result = subprocess.run(command, cwd=path.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def words(text):
    """Places differ between a cell and a file, and numbers between devices."""
    return " ".join(re.findall(r"[a-zA-Z]+", re.sub(r"(Cell In\[\d+\]|\w+\.py):\d+", "", text)))


@pytest.mark.sweep("name", keep=2)
@pytest.mark.parametrize("name", [name for name in PAGES_THAT_RAN if "gallery/" not in name])
def test_the_blocks_print_what_the_page_shows_and_each_mark_runs_after_them(visit, name, tmp_path):
    cells = visit(name).eval_on_selector_all("div.cell", BLOCKS)
    script = []
    for number, cell in enumerate(cells):
        script.append(cell["code"])
        for position, test in enumerate([] if cell["code"] else cell["tests"]):
            (tmp_path / f"mark_{number}_{position}.py").write_text(test)
            script.append(TRY_MARK.format(f"mark_{number}_{position}.py"))
    (tmp_path / "copied.py").write_text("\n".join(script))
    printed = words(run(tmp_path / "copied.py"))
    assert any(cell["tests"] for cell in cells)
    for cell in cells:
        assert not cell["code"] or words(cell["shown"]) in printed


def test_every_example_of_the_api_runs_by_itself(visit, tmp_path):
    page = visit("reference/api", permissions=["clipboard-read", "clipboard-write"])
    examples = []
    for block in page.locator("div.highlight").all():
        block.hover()
        block.locator("button.copybtn").click()
        examples.append(page.evaluate("navigator.clipboard.readText()"))
    assert len(set(examples)) == len(examples) > 15
    (tmp_path / "copied.py").write_text("\n".join(f"exec({code!r}, {{}})" for code in examples))
    run(tmp_path / "copied.py")
