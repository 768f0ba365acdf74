"""Plants a bug that Llama had in transformers: the angles of RoPE are computed under autocast."""

import inspect
from contextlib import nullcontext
from unittest import mock

import pytest
import torch


def unguard_rotary(model):
    """Its rotary embedding no longer switches autocast off."""
    rotary = model.model.rotary_emb
    forward = rotary.forward
    if "autocast" not in inspect.getsource(type(rotary)):
        pytest.skip("this transformers computes the angles in a way that autocast leaves alone")

    def unguarded(*args, **kwargs):
        with mock.patch.object(torch, "autocast", return_value=nullcontext()):
            return forward(*args, **kwargs)

    rotary.forward = unguarded


def under_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return model(**batch, use_cache=False)


def assert_blames_the_angles(report):
    assert report.culprits, str(report)
    culprit = report.culprits[0]
    assert culprit.filename.endswith("modeling_llama.py"), str(report)
    assert culprit.source.startswith("freqs = "), str(report)
    assert culprit.module.endswith("rotary_emb"), str(report)
    assert culprit.magnified_by in ("cos", "sin"), str(report)
    assert "autocast" in culprit.advice
