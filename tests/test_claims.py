import inspect
import sys
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from edgewise import ClaimError, claim, raises, warns
from edgewise._core.notebook import redirected
from tests import standin


@pytest.mark.parametrize("array", [np.ones, jnp.ones, torch.ones], ids=["numpy", "jax", "torch"])
def test_a_true_claim_is_shown_and_a_false_one_is_not(capsys, array):
    claim("Shown.", (array(2) == 1).all())
    with pytest.raises(ClaimError):
        claim("Hidden.", (array(2) == 2).all())
    assert capsys.readouterr().out == "Shown.\n"


def test_a_false_claim_says_where_and_what_was_seen():
    derivative = 0.5
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(ClaimError) as caught:
        claim("The derivative ∂y/∂x is one.", abs(derivative) == 1)
    assert str(caught.value).splitlines() == [
        "false claim: The derivative ∂y/∂x is one.",
        f"  at: {__file__}:{line}",
        "  check: abs(derivative) == 1",
        "  seen: derivative = 0.5",
    ]


def test_a_claim_works_without_source():
    with pytest.raises(ClaimError, match="false claim: Typed"):
        exec("claim('Typed at a prompt.', 1 > 2)")


@pytest.mark.parametrize(
    "check", [(False,), "False", 1, None, iter([False]), np.ones(1, bool), np.float32(1)]
)
def test_a_check_must_be_one_boolean(check):
    with pytest.raises(TypeError, match="one boolean"):
        claim("Sentence.", check)


def test_swapped_arguments_are_refused():
    with pytest.raises(TypeError, match="text must be"):
        claim(True, "Sentence.")


@pytest.mark.skipif(standin.is_active(), reason="no claim for a device is run on the stand-in")
def test_a_limited_claim_must_hold_inside_its_limits(pytestconfig):
    with pytest.raises(ClaimError):
        claim("No.", lambda: False, device=pytestconfig.getoption("--device"), versions="jax>=0.10")


def test_a_claim_is_not_run_outside_its_limits(capsys, pytestconfig):
    other = {"cpu": "gpu", "gpu": "cpu"}[pytestconfig.getoption("--device")]
    claim("Elsewhere.", lambda: 1 / 0, device=other, versions=["jax>=0.10", "torch<2"])
    shown = capsys.readouterr().out
    assert f"[not run: needs torch<2, and this is torch {torch.__version__[:4]}" in shown
    assert f"needs a {other.upper()}" in shown


@pytest.mark.parametrize("available", [False, True])
def test_a_claim_limited_to_a_processor_feature(monkeypatch, capsys, available):
    monkeypatch.setattr("numpy._core._multiarray_umath.__cpu_features__", {"FMA3": available})
    claim("Fused.", available, feature="fma")
    assert ("not run: needs a processor with FMA" in capsys.readouterr().out) != available


@pytest.mark.parametrize("limit", [{"device": "cuda"}, {"feature": "fna"}, {"versions": "troch<3"}])
def test_a_misspelt_limit_is_an_error(limit):
    with pytest.raises(ValueError, match=next(iter(limit))):
        claim("Sentence.", True, **limit)


@pytest.mark.parametrize(
    ("block", "seen"),
    [(lambda: None, "nothing was raised"), (lambda: {}[0], "KeyError"), (lambda: int("x"), "'x'")],
)
def test_raises_needs_the_type_and_the_message(block, seen):
    with pytest.raises(ClaimError, match=f"seen: .*{seen}"), raises(ValueError, "math domain"):
        block()


def test_a_quoted_message_has_no_color_codes(capsys):
    with raises(ValueError, "failed"):
        raise ValueError("load \x1b[1mfailed\x1b[0m")
    assert capsys.readouterr().out.endswith("\nload failed\n")


def test_raises_does_not_swallow_a_false_claim():
    with pytest.raises(ClaimError, match="Inner"), raises(AssertionError, "Inner"):
        claim("Inner.", False)


def test_warns_needs_its_warning_and_passes_on_others():
    with pytest.raises(ClaimError, match="no warning"), warns(UserWarning, "wanted"):
        pass

    def warn_twice():
        with warns(UserWarning, "wanted"):
            warnings.warn("wanted", stacklevel=1)
            warnings.warn("another", stacklevel=1)

    with pytest.raises(UserWarning, match="another"):
        warn_twice()


def test_text_stays_text_in_html():
    shown = []
    with redirected(shown.append):
        claim("<script> `a<b`", "<i>" != "")
        with raises(ValueError, "img"):
            raise ValueError("<img src=x>")
    assert "&lt;script&gt; <code>a&lt;b</code>" in shown[0].data["text/html"]
    assert "<i>" not in shown[0].data["text/html"]
    assert "&lt;img src=x&gt;" in shown[1].data["text/html"]


def test_a_claim_can_wait_for_an_environment_variable(monkeypatch, capsys):
    monkeypatch.delenv("EDGEWISE_EXTRA", raising=False)
    claim("It holds.", False, environment="EDGEWISE_EXTRA")
    assert "not run: needs EDGEWISE_EXTRA set" in capsys.readouterr().out
    monkeypatch.setenv("EDGEWISE_EXTRA", "1")
    with pytest.raises(ClaimError):
        claim("It holds.", False, environment="EDGEWISE_EXTRA")


def test_a_claim_can_need_a_program(capsys):
    claim("It holds.", False, program="no-such-program")
    assert "not run: needs no-such-program" in capsys.readouterr().out
    with pytest.raises(ClaimError):
        claim("It holds.", False, program=sys.executable)
