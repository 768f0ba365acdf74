"""Work that a check of a small, healthy function has no need to do."""

import psutil
import pytest
import torch

from edgewise._backends.torch import kernels
from edgewise._checks.grad.digits import Digits
from edgewise._checks.grad.distances import Exact
from edgewise._core.undo import file_calls
from tests.frameworks import Torch, check, normal


@pytest.fixture
def check_tanh():
    tanh = Torch().with_backward(torch.tanh, lambda grad, x: grad * (1 - x.tanh() ** 2))
    x = Torch().array(normal(1000) / 4)

    def run(fn=tanh):
        assert check(fn, x).ok

    return run


@pytest.fixture
def spy(monkeypatch):
    """Its lists are beyond the reach of fn, so no run undoes them."""

    def calls_of(owner, name):
        calls, original = [], getattr(owner, name)

        def noting(*args, **kwargs):
            calls.append(args)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, noting)
        return calls

    return calls_of


def test_a_cotangent_is_not_made_op_by_op(check_tanh, spy):
    launches = spy(kernels, "launch")
    check_tanh()
    names = {schema.name for _, schema, _, _ in launches}
    assert "tanh" in names
    assert names.isdisjoint({"lift_fresh", "new_zeros", "copy", "view"})


def test_the_code_of_a_library_is_read_only_by_the_first_check(check_tanh, spy):
    check_tanh()
    read = spy(file_calls, "may_write")
    check_tanh()
    names = {code.co_name for (code,) in read}
    assert "backward" in names
    assert "save_for_backward" not in names


def test_a_small_check_neither_asks_for_free_memory_nor_looks_for_lost_digits(check_tanh, spy):
    asked, measured = spy(psutil, "virtual_memory"), spy(Digits, "_errors")
    check_tanh()
    assert (asked, measured) == ([], [])


def test_without_a_custom_rule_only_the_first_cotangent_is_compared_by_element(check_tanh, spy):
    distances = spy(Exact, "distance")
    check_tanh(torch.tanh)
    assert len(distances) == 1
    check_tanh()
    assert len(distances) == 1 + 2
