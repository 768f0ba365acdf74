"""The assertions and small programs that the tests of find_precision_loss share."""

import numpy as np
import torch

from tests.cases.casebook import marked_lines
from tests.core.diagnostics import lines_of

SMALL = np.linspace(1e-5, 3e-5, 8, dtype=np.float32)


def gain(xp, x):
    grown = xp.exp(x)  # <- here
    return 2 * (grown - 1)


def half(*shape, mean=0.0, scale=1.0):
    return (mean + scale * torch.randn(shape)).bfloat16()


def deep(x, weight, layers):
    for _ in range(layers):
        x = torch.tanh(x @ weight)
    return x


def assert_blames(report, function, cause):
    assert lines_of(*report.culprits) == marked_lines(function), str(report)
    assert report.culprits[0].cause == cause, str(report)
    assert not report.unchecked, str(report)
