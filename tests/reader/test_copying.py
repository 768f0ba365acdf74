"""Copies the code that a page shows into a file, and runs it."""

import re
import subprocess
import sys

import pytest

from tests.reader.built_site import CLIPBOARD, PAGES_THAT_RAN

GUIDES_AND_REFERENCE = [name for name in PAGES_THAT_RAN if "gallery/" not in name]
# What the cells whose code is shown have printed, and the tests in the marks of the other cells.
OUTPUTS = "div.cell:has(.cell_input) .cell_output :is(.stream pre, .edgewise-report, table)"
MARKS = "div.cell:not(:has(.cell_input)) .claim-held pre"
# A mark's test gets a copy of the variables, as if the reader had tried it and gone on.
TRY_MARK = "exec(compile(open({0!r}).read(), {0!r}, 'exec'), dict(globals()))"


def run(path):
    command = [sys.executable, path.name]
    result = subprocess.run(command, cwd=path.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def words(text):
    """Source locations differ between a cell and a file, and numbers between devices."""
    return " ".join(re.findall(r"[a-zA-Z]+", re.sub(r"(Cell In\[\d+\]|\w+\.py):\d+", "", text)))


def press(button):
    """What a copy button puts on the clipboard. It appears when the pointer is over its block."""
    button.locator("..").hover()
    button.click()
    return button.page.evaluate("navigator.clipboard.readText()")


@pytest.mark.sweep("name", keep=2)
@pytest.mark.parametrize("name", GUIDES_AND_REFERENCE)
def test_every_copy_button_in_order_gives_a_file_that_prints_the_results(visit, name, tmp_path):
    page = visit(name, permissions=CLIPBOARD)
    # Python is always in a cell, as its input or as a listing in its output.
    blocks = [press(button) for button in page.locator("div.cell button.copybtn").all()]
    assert len(blocks) >= page.locator(".cell_input").count()
    (tmp_path / "copied.py").write_text("\n".join(blocks))
    printed = words(run(tmp_path / "copied.py"))
    for output in page.locator(OUTPUTS).all_inner_texts():
        assert words(output) in printed


@pytest.mark.sweep("name")
@pytest.mark.parametrize("name", GUIDES_AND_REFERENCE)
def test_each_mark_runs_after_the_code_above_it(visit, name, tmp_path):
    page, script = visit(name), []
    blocks = page.eval_on_selector_all(
        f".cell_input pre, {MARKS}",
        "all => all.map((pre) => [pre.textContent, !pre.closest('.cell_input')])",
    )
    assert page.locator(".claim-held").count()
    for number, (code, is_mark) in enumerate(blocks):
        if is_mark:
            (tmp_path / f"mark_{number}.py").write_text(code)
        script.append(TRY_MARK.format(f"mark_{number}.py") if is_mark else code)
    (tmp_path / "copied.py").write_text("\n".join(script))
    run(tmp_path / "copied.py")


def test_every_example_of_the_api_runs_by_itself(visit, tmp_path):
    page = visit("reference/api", permissions=CLIPBOARD)
    examples = [press(button) for button in page.locator("div.highlight button.copybtn").all()]
    assert len(set(examples)) == len(examples) > 15
    (tmp_path / "copied.py").write_text("\n".join(f"exec({code!r}, {{}})" for code in examples))
    run(tmp_path / "copied.py")
