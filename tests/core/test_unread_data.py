"""Large data costs nothing unless code names it. It is then saved, or the call is refused."""

import contextlib
import functools
import itertools
import tracemalloc
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from edgewise import find_nonfinite
from edgewise._core.undo import following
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


def test_a_literal_or_a_forwarded_name_does_not_count_as_naming_all_data(records):
    class Options:
        def __getattr__(self, name):
            return getattr(torch, name)

    def step(self, x):
        return Options().sin(getattr(self, "model", None)(x))

    assert extra_bytes(find_nonfinite, step, records, None) < 4 * MIB


def from_a_package(source):
    names = {"__name__": "package"}
    exec(compile(source, "/site-packages/package.py", "exec"), names)
    return names["function"]


def test_a_package_that_means_other_data_of_the_same_name_costs_nothing(records):
    values_of = from_a_package("def function(tensor):\n    return tensor.data")
    step = lambda self, x: values_of(self.model(x))  # noqa: E731
    assert extra_bytes(find_nonfinite, step, records, None) < 4 * MIB


def test_a_constructor_or_a_packages_method_of_the_same_name_does_not_name_the_data(records):
    class Evaluating(Trainer):
        def evaluate(self):
            return len(self.data)

    class Batch:
        def __init__(self, x):
            self.x = x

    of_package = from_a_package("def function(x):\n    return x.evaluate if x is None else x")

    def peak(data):
        trainer = Evaluating(data)
        return peak_bytes(
            find_nonfinite, lambda x: trainer.step(of_package(Batch(x).x)), torch.ones(2)
        )

    peak(None)
    assert peak(records) - peak(None) < 4 * MIB


def test_a_package_that_is_handed_the_holder_of_large_data_may_edit_it(records):
    relabel = from_a_package("def function(held):\n    held[0].data[-1]['label'] += 1")
    held = [Trainer(records)]
    assert_ok(find_nonfinite(lambda x: relabel(held) or x, torch.ones(2)))
    assert records[-1]["label"] == 2


def test_an_array_that_is_read_only_is_never_copied(tmp_path):
    np.zeros(40 * MIB, np.uint8).tofile(tmp_path / "tokens")
    frozen = np.zeros(40 * MIB, np.uint8)
    frozen.flags.writeable = False

    def step(self, x):
        return self.model(x) * int(self.data[0])

    for tokens in (frozen, np.memmap(tmp_path / "tokens", np.uint8, "r")):
        assert extra_bytes(find_nonfinite, step, tokens, [0]) < 4 * MIB


@each_eager_diagnostic
def test_named_data_that_does_not_fit_is_refused_before_fn_runs(diagnose, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * MIB))
    trainer, runs = Trainer(np.zeros(40 * MIB, np.uint8)), itertools.count()

    def step(trainer, x):
        return x * next(runs) * int(trainer.data[0])

    expected = r"`argument 0 data`.* 40.0 MiB, and there is room for 32.0 MiB.*pass only that batch"
    with pytest.raises(MemoryError, match=expected):
        diagnose(step, trainer, torch.ones(2, requires_grad=True))
    assert next(runs) == 0


def test_too_many_records_are_refused_even_if_only_a_package_names_them(records, monkeypatch):
    monkeypatch.setattr(following, "MOST_OBJECTS", 20_000)
    label = from_a_package("def function(holder):\n    return holder.data[0]['label']")
    trainer, calls = Trainer(records), []

    def step(x):
        calls.append(1)
        with contextlib.suppress(Exception):
            return x * label(trainer)

    with pytest.raises(MemoryError, match="about 100,001 Python objects"):
        find_nonfinite(step, torch.ones(2))
    # The refusal comes in the middle of the step, which is then undone.
    assert calls == []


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
    """Each method writes one row of an array that is too large to be saved unless it is named."""

    def __init__(self):
        self.rows = np.zeros((2**19, 4))
        self.get = functools.partial(getattr, self)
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

    def by_partial(self):
        self.get("ROWS".lower())[0] = 1

    def by_getattribute(self):
        self.__getattribute__("ROWS".lower())[0] = 1

    def by_returned_row(self):
        row = next(iter(self.rows))
        row[:] = 1

    def by_positional_out(self):
        np.add(self.rows[:1], 1, self.rows[:1])


@pytest.mark.parametrize("way", [name for name in vars(Replay) if name.startswith("by_")])
def test_a_write_to_bulk_data_is_restored_whatever_else_the_step_calls_it(way):
    buffer = Replay()
    write, alias = getattr(buffer, way), buffer.rows

    def step(x):
        write()
        return x * alias[1, 0]

    assert find_nonfinite(step, torch.ones(2)).ok
    assert not alias.any()
    write()
    assert alias.any()
