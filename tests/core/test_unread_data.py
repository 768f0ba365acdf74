"""Data that a step could reach, and does not read, costs nothing. Cost is counted in bytes."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

from edgewise import find_nonfinite
from tests.core.diagnostics import assert_ok, each_eager_diagnostic

MIB = 2**20


def peak_bytes(diagnose, *call):
    tracemalloc.start()
    try:
        assert_ok(diagnose(*call))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Trainer:
    def __init__(self, data):
        self.model, self.data = nn.Linear(2, 2), data

    def step(self, x):
        return self.model(x)

    def step_on_one_record(self, x):
        return self.model(x) * self.data[-1]["label"]


def extra_bytes(diagnose, step, large, small):
    x = torch.ones(2)
    # The first call also imports.
    diagnose(step.__get__(Trainer(small)), x)
    with_large, with_small = (
        peak_bytes(diagnose, step.__get__(Trainer(d)), x) for d in (large, small)
    )
    return with_large - with_small


@pytest.fixture(scope="module")
def records():
    return [{"ids": [i, i], "label": 1 + i % 2} for i in range(50_000)]


@each_eager_diagnostic
def test_records_that_are_never_read_are_not_saved(records, diagnose):
    assert extra_bytes(diagnose, Trainer.step, records, None) < 4 * MIB


@each_eager_diagnostic
def test_reading_one_record_does_not_save_the_others(records, diagnose):
    # That leaves room for a copy of the list itself, which is 0.4 MiB.
    assert extra_bytes(diagnose, Trainer.step_on_one_record, records, records[-1:]) < 4 * MIB


@each_eager_diagnostic
@pytest.mark.parametrize("is_mapped", [True, False], ids=["memory map", "array"])
def test_tokens_that_are_never_read_are_not_copied(is_mapped, diagnose, tmp_path):
    tokens = np.memmap(tmp_path / "tokens", np.uint8, "w+", shape=40 * MIB)
    assert (
        extra_bytes(diagnose, Trainer.step, tokens if is_mapped else np.array(tokens), None)
        < 4 * MIB
    )


def test_memory_grows_no_faster_than_a_chain_of_objects():
    class Link:
        def __init__(self, rest):
            self.rest = rest

    def peak(length):
        chain = None
        for _ in range(length):
            chain = Link(chain)
        return peak_bytes(find_nonfinite, lambda chain, x: x, chain, torch.ones(2))

    # The first call also imports.
    peak(1)
    assert peak(4000) < 6 * peak(1000)


class Replay:
    """Each method writes one row of an array that is too large to be copied on sight."""

    def __init__(self):
        self.rows = np.zeros((2**19, 4))
        self.by_name, self.listed = {"rows": self.rows}, [[self.rows]]

    def by_attribute(self):
        self.rows[0] = 1

    def by_getattr(self):
        for name in ["rows"]:
            getattr(self, name)[0] = 1

    def by_key(self):
        self.by_name["rows"][:1] += 1

    def by_loop(self):
        for rows in self.by_name.values():
            rows[0] = 1

    def by_position(self):
        self.listed[0][0][0] = 1


@pytest.mark.parametrize("way", [name for name in vars(Replay) if name.startswith("by_")])
def test_a_write_to_bulk_data_is_put_back_whatever_else_the_step_calls_it(way):
    buffer = Replay()
    write, alias = getattr(buffer, way), buffer.rows

    def step(x):
        write()
        return x * alias[1, 0]

    assert find_nonfinite(step, torch.ones(2)).ok
    assert not alias.any()
    write()
    assert alias.any()
