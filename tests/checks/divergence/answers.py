"""The assertions and small models that the tests of find_divergence share."""

import copy

import numpy as np
import torch
from torch import nn

from tests.cases.casebook import marked_lines


def normal(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape), dtype=torch.float32)


def lines_named(report, side, most=3):
    """The lines of the first suspects on one side, and those of their callers."""
    suspects = [suspect for suspect in report.suspects if suspect.side == side][:most]
    return {(at.filename, at.lineno) for suspect in suspects for at in (suspect, *suspect.callers)}


def is_right(case, report):
    """Whether the verdict is correct and a marked line is among a side's first three suspects."""
    marked = set(marked_lines(case.build))
    named = lines_named(report, "reference") | lines_named(report, "candidate")
    is_named = bool(named & marked) if marked else case.truth != "same" or not named
    return report.verdict == case.truth and is_named and case.path in str(report)


def assert_same(report):
    assert (report.verdict, report.ok, report.suspects) == ("same", True, ()), str(report)


def assert_different(report):
    assert report.verdict == "different", str(report)


def assert_unchecked(report, words):
    assert report.verdict == "undecided", str(report)
    assert any(words in str(item) for item in report.unchecked), str(report)


def assert_diverges_in(report, function, side="candidate", most=1):
    assert_different(report)
    assert lines_named(report, side, most) & set(marked_lines(function)), str(report)


def assert_pattern(report, text):
    assert_different(report)
    assert any(text in pattern for pattern in report.patterns), str(report)


def mlp(seed=0, width=32, activation=nn.GELU):
    """Its linear layers are 0, 2, 4 and 6."""
    torch.manual_seed(seed)
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), activation())]
    return nn.Sequential(*layers[:-1])


def quantized(model, ruined=None):
    """A copy with 8-bit weights. The layer named `ruined` gets only three levels."""
    result = copy.deepcopy(model)
    for name, layer in result.named_modules():
        if isinstance(layer, nn.Linear):
            weight = layer.weight.detach()
            scale = weight.abs().amax(1, keepdim=True) / (1 if name == ruined else 127)
            weight.copy_((weight / scale).round() * scale)
    return result
