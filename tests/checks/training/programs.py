"""Training programs with known answers. The labels are model-labelled.

A program with a bug takes a flag that plants it, and has ``# here`` on a line that the finding
must name. Each program returns its weights, which must be those of an unchecked run.
"""

import warnings

import numpy as np
import pytest
import torch

from edgewise import check_training
from tests.core.snapshots import seed_global_generators
from tests.stacks.states import assert_same_bits, bits


class Programs:
    def __init__(self):
        self.bugs, self.healthy_programs = [], []

    def bug(self, kind, also=()):
        def add(program):
            self.bugs.append(pytest.param(program, {kind, *also}, kind, id=program.__name__))
            return program

        return add

    def healthy(self, program):
        self.healthy_programs.append(pytest.param(program, id=program.__name__))
        return program


def seeded(program, *args):
    seed_global_generators(0)
    # On a GPU, atomic additions make even two plain runs differ.
    torch.use_deterministic_algorithms(torch.zeros(()).is_cuda, warn_only=True)
    try:
        with warnings.catch_warnings():
            # These two keep their atomics, which do not reach the weights: the first sums only the
            # loss that way, and the second has one block of keys in sequences as short as ours.
            warnings.filterwarnings("ignore", "nll_loss2d_forward.* does not have a deterministic")
            warnings.filterwarnings("ignore", ".* [Aa]ttention defaults to a non-deterministic")
            result = program(*args)
    finally:
        torch.use_deterministic_algorithms(False)
    result = result.state_dict() if isinstance(result, torch.nn.Module) else result
    return bits([result, torch.rand(3), np.random.rand(3)])


def checked(program, *args):
    """The report, once the run has ended exactly where an unchecked run does."""
    plain = seeded(program, *args)
    with check_training() as check:
        observed = seeded(program, *args)
    assert_same_bits(observed, plain)
    return check.report


def assert_found(program, allowed, kind):
    report = checked(program, True)
    assert kind in {finding.kind for finding in report.findings} <= allowed, report
    finding = next(finding for finding in report.findings if finding.kind == kind)
    assert any(line.source.endswith("# here") for line in (finding, *finding.callers)), report
    assert not report.ok
    checked(program, False).raise_if_failed()
