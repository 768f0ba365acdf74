"""An iterator cannot be rewound, so it is replayed if it is an argument. Others are left alone."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from edgewise import find_nonfinite, watch
from tests.core.diagnostics import (
    EAGER,
    assert_born_in,
    assert_born_in_or_unchecked,
    assert_ok,
    each_eager_diagnostic,
    in_each_framework_each_diagnostic,
)
from tests.core.readers import Loader, Reader
from tests.frameworks import check
from tests.processes import isolated

ITERATORS = {
    "list": iter,
    "generator": lambda items: (item for item in items),
    "chain": itertools.chain,
    "class": Reader,
}


def notes_an_iterator(report):
    return any("iterator" in note for note in report.notes) and "iterator" in str(report)


@pytest.mark.parametrize("kind", ITERATORS)
@in_each_framework_each_diagnostic
def test_an_argument_advances_once_and_every_run_gets_the_same_items(kind, fw, diagnose):
    # A list would be restored after each run.
    runs, matches = itertools.count(), itertools.count()

    def step(x, scales):
        next(runs)
        taken = next(scales), next(scales)
        if taken == (2, 3):
            next(matches)
        return fw.xp.sin(x) * sum(taken)

    scales = ITERATORS[kind]([1, 2, 3, 4, 5])
    next(scales)
    report = diagnose(step, fw.array([0.5, 1.0]), scales)
    assert list(scales) == [4, 5]
    assert next(runs) == next(matches) > 0
    assert_ok(report)
    assert notes_an_iterator(report), str(report)


@pytest.mark.parametrize("place", ["keyword", "in a dict"])
@in_each_framework_each_diagnostic
def test_a_keyword_or_a_nested_argument_is_replayed_too(place, fw, diagnose):
    x, scales = fw.array([0.5, 1.0]), iter([1, 2, 3])
    if place == "keyword":
        report = diagnose(lambda x, scales: x * next(scales), x, kwargs={"scales": scales})
    else:
        report = diagnose(lambda x, data: x * next(data["train"]), x, {"train": scales})
    assert list(scales) == [2, 3]
    assert_ok(report)
    assert notes_an_iterator(report), str(report)


@in_each_framework_each_diagnostic
def test_every_run_reaches_the_same_end(fw, diagnose):
    scales = iter([1, 2, 3])
    assert_ok(diagnose(lambda x, scales: x * sum(scales), fw.array([0.5, 1.0]), scales))
    assert list(scales) == []


@in_each_framework_each_diagnostic
def test_a_call_with_no_iterator_has_no_such_note(fw, diagnose):
    assert not notes_an_iterator(diagnose(lambda x, scales: x * scales[0], fw.array([1.0]), [2]))


@in_each_framework_each_diagnostic
def test_a_captured_iterator_is_left_alone(fw, diagnose):
    runs, scales = itertools.count(), (2 for _ in range(10_000))

    def step(x):
        next(runs)
        return fw.xp.sin(x) * next(scales)

    assert_ok(diagnose(step, fw.array([0.5, 1.0])))
    assert 10_000 - len(list(scales)) == next(runs) > 0


def test_a_captured_iterator_that_makes_runs_differ_is_unchecked_and_not_wrong(fw):
    scales = itertools.count(1)
    report = check(lambda x: fw.xp.sin(x) * next(scales), fw.array([0.5, 1.0]))
    assert (report.verdict, report.mismatches) == ("undecided", ())
    assert report.unchecked


def test_a_captured_iterator_is_not_mistaken_for_the_compiler(fw):
    signs = itertools.chain([-1], itertools.repeat(1))

    def step(x):
        return fw.xp.log(x * next(signs))  # <- here

    assert_born_in_or_unchecked(find_nonfinite(step, fw.constant([1.0, 2.0])), step)


def step_on_next(model, batches):
    return model(next(batches).to(model.weight.device).log())  # <- here


def batches_of(*values, **options):
    generator = torch.Generator(torch.get_default_device())
    return iter(DataLoader(torch.tensor(values).float()[:, None], generator=generator, **options))


@each_eager_diagnostic
def test_a_data_loader_advances_by_one_batch(diagnose):
    batches = batches_of(2, 3, 4)
    report = diagnose(step_on_next, nn.Linear(1, 1), batches)
    assert [batch.item() for batch in batches] == [3, 4]
    assert_ok(report)
    assert notes_an_iterator(report), str(report)


def test_the_bad_batch_of_a_data_loader_is_the_one_that_is_followed():
    batches = batches_of(-1, 2, 3)
    assert_born_in(find_nonfinite(step_on_next, nn.Linear(1, 1), batches), step_on_next)
    assert [batch.item() for batch in batches] == [2, 3]


# Workers are forked, which is not safe once JAX has started its threads.
@isolated()
def test_a_data_loader_with_workers_continues_in_order():
    batches = batches_of(*range(1, 21), num_workers=1, timeout=60)
    next(batches)
    for diagnose in EAGER.values():
        assert_ok(diagnose(step_on_next, nn.Linear(1, 1), batches))
    assert [batch.item() for batch in batches] == list(range(2 + len(EAGER), 21))


def test_a_captured_iterator_that_one_run_advances_gets_a_note():
    batches = iter([torch.ones(2), torch.zeros(2)])
    assert notes_an_iterator(find_nonfinite(lambda x: x * next(batches), torch.ones(2)))


@each_eager_diagnostic
def test_a_loader_that_restarts_is_an_object_like_any_other(diagnose):
    loader = Loader([2, 3])
    assert sum(loader) == 5

    def epoch(x, loader):
        assert sum(loader) == 5
        return x.sin()

    report = diagnose(epoch, torch.ones(2, requires_grad=True), loader)
    assert_ok(report)
    assert (loader.position, notes_an_iterator(report)) == (2, False)


@pytest.mark.parametrize("wrap", [find_nonfinite, lambda fn, *args: watch(fn)(*args)])
def test_an_iterator_keeps_its_class_its_attributes_and_its_special_methods(wrap):
    class Indexed(Reader):
        def __getitem__(self, index):
            return self.items[index]

    def step(x, reader):
        assert isinstance(reader, Indexed)
        assert not hasattr(reader, "__len__")
        reader.last = reader[0] + next(reader)
        return x

    wrap(step, torch.ones(1), reader := Indexed([2, 3]))
    assert (reader.last, reader.position) == (4, 1)
