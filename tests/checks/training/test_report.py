"""What the report says of what it saw, and of what it did not."""

import json
import re
import threading
from pathlib import Path

import jax
import pytest
import torch

import edgewise
from edgewise import ReportError, check_training
from edgewise._checks.training.rules import KINDS
from tests.checks.training import in_jax, in_torch
from tests.checks.training.in_torch import classify, fit, mlp, model_with_a_custom_kernel
from tests.checks.training.programs import checked

ROOT = Path(__file__).parents[3]


def in_a_thread():
    # The default device does not apply in another thread, so the model is made there too.
    thread = threading.Thread(target=lambda: fit(mlp()))
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(lambda: None, id="nothing"),
        pytest.param(lambda: classify(mlp()), id="forward"),
        pytest.param(lambda: [classify(mlp()).backward() for _ in range(4)], id="backward"),
        pytest.param(lambda: jax.grad(in_jax.classify)(in_jax.start(), *in_jax.batch()), id="grad"),
        in_a_thread,
    ],
)
def test_a_run_with_no_visible_training_is_not_ok(program):
    with check_training() as check:
        program()
    report = check.report
    assert (report.ok, report.saw_training, report.findings) == (False, False, ())
    with pytest.raises(ReportError, match="No training was seen"):
        report.raise_if_failed()


def test_a_run_that_fails_before_it_trains_is_reported_as_failed():
    with pytest.raises(KeyError), check_training() as check:
        raise KeyError
    (item,) = check.report.unchecked
    assert "ended with an exception" in item.reason


def test_each_kind_is_accounted_for_once():
    with check_training(ignore="stale gradients") as check:
        in_torch.update_by_hand(is_buggy=True)
    report = check.report
    assert (report.ok, report.ignored) == (True, ("stale gradients",))
    named = [*report.looked_for, *report.ignored, *(item.what for item in report.not_applicable)]
    assert sorted(named) == sorted(KINDS)
    assert all(kind in " ".join(str(report).split()) for kind in KINDS)
    assert json.loads(json.dumps(report.to_dict()))["looked_for"] == list(report.looked_for)


def test_one_update_cannot_show_stale_gradients():
    report = checked(lambda: fit(mlp(), steps=1))
    assert [item.what for item in report.unchecked] == ["stale gradients", "repeated randomness"]


def test_what_a_custom_kernel_hides_is_unchecked():
    report = checked(lambda: fit(model_with_a_custom_kernel()))
    reasons = {item.what: item.reason for item in report.unchecked}
    assert not report.findings
    assert "custom kernel" in reasons["mixed examples"]
    assert {"stale gradients", "wrong loss input"} <= set(report.looked_for)


def test_a_warm_up_that_is_cut_short_is_unchecked_and_no_finding():
    model = mlp()
    with pytest.raises(KeyboardInterrupt), check_training() as check:  # noqa: PT012
        fit(model, optimizer=torch.optim.SGD(model.parameters(), 0.0))
        raise KeyboardInterrupt
    assert [item.what for item in check.report.unchecked] == ["frozen weights"]
    assert not check.report.findings


def test_what_may_be_deliberate_is_a_note():
    report = checked(in_torch.only_the_head_is_optimized)
    assert report.ok
    (note,) = report.notes
    assert re.fullmatch(
        r"No optimizer holds (`0\.(weight|bias)`, ){2}although they get gradients.", note
    )


def test_mixing_within_a_scan_over_layers_is_a_note():
    def loss(params, x, y):
        def layer(hidden, _):
            return jax.nn.softmax(hidden @ params["hidden"], axis=0), None

        return in_jax.classify(params, jax.lax.scan(layer, x, length=2)[0], y)

    report = checked(lambda: in_jax.fit(loss))
    assert not report.findings
    (note,) = report.notes
    assert "one example in the batch depends on the others" in note


def test_a_bug_that_may_be_deliberate_names_ignore():
    (finding,) = checked(in_torch.attention_dropout_that_ignores_the_mode, True).findings
    assert "Monte Carlo dropout, tell the check to ignore `wrong mode`" in finding.fix


def test_bad_use_is_refused():
    with pytest.raises(ValueError, match="cannot ignore 'typo'"):
        check_training(ignore=["clipping", "typo"])
    with check_training() as check, pytest.raises(RuntimeError, match="nested in another"):
        check_training().__enter__()
    with pytest.raises(RuntimeError, match="has already been used"):
        check.__enter__()


def test_a_guide_is_a_link_where_the_site_has_an_address(monkeypatch):
    report = checked(in_torch.update_by_hand, True)
    monkeypatch.setenv("EDGEWISE_SITE_URL", "https://example.org/edgewise")
    address = "https://example.org/edgewise/guides/learns-badly.html#stale-gradients"
    assert address in str(report)
    assert f'<a href="{address}">' in report.as_html()


def links_in_the_rules():
    for path in sorted((Path(edgewise.__file__).parent / "_checks/training/rules").glob("*.py")):
        text = path.read_text()
        for page in re.findall(r'_GUIDE = "(.*)"', text):
            text = text.replace("{_GUIDE}", page)
        yield from re.findall(r'"(guides/[\w-]+)\.html#?([\w-]*)"', text)


LINKS = sorted(set(links_in_the_rules()))


def test_the_search_for_links_finds_them():
    """Otherwise the next test would be skipped for want of parameters."""
    assert len(LINKS) >= len(KINDS)


@pytest.mark.parametrize(("page", "anchor"), LINKS)
def test_each_link_leads_to_a_section(page, anchor):
    headings = re.findall(r"^#+ (.*)", (ROOT / "docs" / f"{page}.md").read_text(), re.MULTILINE)
    anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    assert anchor in {"", *anchors}
