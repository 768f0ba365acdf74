"""A plain step in PyTorch."""

import math

import pytest
import torch
from torch import nn

from edgewise import find_nonfinite, watch
from tests.checks.watch.runs import (
    Run,
    assert_bad_batches_are_skipped,
    batches,
    caught,
    distance,
    trained,
)
from tests.checks.watch.variants import RUNS
from tests.core.diagnostics import assert_born_in, each
from tests.stacks.states import assert_same_bits, bits


@each(RUNS)
def test_continuing_after_an_error_equals_skipping_the_batch(case):
    # `watch` needs one step to learn that the optimizer is never used.
    first = 1 if case.__name__.endswith("ByHand") else 0
    assert_bad_batches_are_skipped(case, bad=(first, 4, 5), count=8)


def test_a_first_step_with_no_optimizer_is_restored():
    weight = torch.ones(3, 2, requires_grad=True)

    @watch
    def step(x, y):
        distance(x @ weight, y).backward()
        weight.data -= weight.grad

    assert_born_in(caught(step, *batches(1, bad=[0])[0]).report, distance)
    assert weight.eq(1).all()
    assert weight.grad is None


@pytest.mark.parametrize("part", ["model", "step"])
def test_compiled_code_is_watched_and_is_not_compiled_again(part):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    class Compiled(Run):
        def __init__(self):
            super().__init__()
            if part == "model":
                self.model = torch.compile(self.model, backend=backend)
            else:
                self.step = torch.compile(self.step, backend=backend)

        def step(self, x, y):
            self.optimizer.zero_grad()
            distance(self.model(x), y).backward()
            self.optimizer.step()

    assert_bad_batches_are_skipped(Compiled)
    run = Compiled()
    step = watch(run.step)
    trained(run, step, batches(3))
    count = len(graphs)
    trained(run, step, batches(3))
    assert len(graphs) == count > 0
    torch.compiler.reset()


STEPS_TAKEN = 0


def test_globals_closed_over_variables_and_class_attributes_are_restored():
    run, calls = Run(), 0

    class Tally:
        total = 0

    @watch
    def step(x, y):
        global STEPS_TAKEN
        nonlocal calls
        STEPS_TAKEN, calls, Tally.total = STEPS_TAKEN + 1, calls + 1, Tally.total + 1
        run.step(x, y)

    before = STEPS_TAKEN
    trained(run, step, batches(4, bad=[2]))
    assert (STEPS_TAKEN - before, calls, Tally.total) == (3, 3, 3)


def test_a_replay_does_nothing_that_the_stopped_step_did_not(tmp_path):
    run = Run()

    @watch
    def step(x, y):
        run.step(x, y)
        (tmp_path / "checkpoint").touch()

    caught(step, *batches(1, bad=[0])[0])
    assert not list(tmp_path.iterdir())


def test_an_iterator_among_the_arguments_advances_once_and_gives_the_bad_batch_again():
    run, source = Run(), iter(batches(4, bad=[1]))
    step = watch(lambda data: run.step(*next(data)))
    step(source)
    error = caught(step, source)
    assert_born_in(error.report, distance)
    assert_same_bits(bits(next(*error.arguments)), bits(batches(4, bad=[1])[1]))
    assert len(list(source)) == 2


def test_a_captured_iterator_makes_the_cause_unchecked():
    run, source = Run(), iter(batches(6, bad=[0]))
    error = caught(watch(lambda: run.step(*next(source))))
    assert not error.report.ok
    assert "captured iterator" in str(error)


def test_a_forward_pass_made_before_the_step_leaves_its_loss_to_be_followed():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters())

    def finish_episode(scores, rewards):
        optimizer.zero_grad()
        advantages = rewards / rewards.sum()  # <- here
        (scores * advantages).sum().backward()
        optimizer.step()

    step, x, before = watch(finish_episode), torch.zeros(2, 3), bits(model.state_dict())
    assert_born_in(caught(step, model(x), torch.zeros(2)).report, finish_episode)
    report = caught(step, model(x).mul(0).sqrt(), torch.ones(2)).report
    assert "come from outside the watched function" in report.unchecked[0].reason
    assert_same_bits(bits(model.state_dict()), before)

    step(scores := model(x), torch.ones(2))
    with pytest.raises(RuntimeError, match="a second time"):
        step(scores, torch.ones(2))


def test_a_batch_that_is_a_slice_of_the_dataset_is_named_with_its_own_index():
    data, step = torch.ones(4, 8, 5), watch(Run().step)
    data[2, 6, 4] = data[0, 0, 0] = math.nan
    origin = caught(step, data[2, :, :3], data[2, :, 3:]).report.origin
    assert (origin.argnum, origin.index) == (1, (6, 1))


def test_a_bad_loss_with_a_finite_gradient_is_caught_before_the_update():
    run = Run()

    def step(x, y):
        loss = run.loss(x, y) + (-y.abs()).log().sum()  # <- here
        loss.backward()
        run.update()

    before = run.state()
    report = caught(watch(step), *batches(1)[0]).report
    assert_born_in(report, step)
    assert (report.origin.phase, report.origin.reaches) == ("forward", "the loss")
    assert_same_bits(run.state(), before)


def test_a_nan_in_the_batch_or_the_weights_is_an_input():
    run, (x, y) = Run(), batches(1)[0]
    step = watch(run.step)
    assert caught(step, x, y / 0 * 0).report.origin.argnum == 1
    run.model[0].weight.detach().fill_(math.nan)
    error = caught(step, x, y)
    assert error.report.origin.path.endswith("0.weight")
    assert "be restored" not in " ".join(str(error).split())


def test_masks_are_no_alarm_in_scores_weights_buffers_or_results():
    model = nn.Linear(3, 3)
    model.bias.detach()[0] = -math.inf
    model.register_buffer("mask", torch.tensor([0, -math.inf, 0]))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @watch
    def step(x):
        scores = model(x) + model.mask
        (-scores.log_softmax(-1)[:, 2].mean()).backward()
        optimizer.step()
        return scores

    assert all(step(x).isneginf().any() for x, _ in batches(4))
    assert caught(step, torch.full((1, 3), math.nan)).step == 4


def test_large_finite_values_are_no_alarm():
    weight = nn.Parameter(torch.full((8,), 3e38))
    optimizer = torch.optim.SGD([weight], 0.0)

    @watch
    def step():
        (weight - weight.detach()).mul(3e38).sum().backward()
        optimizer.step()

    step()
    assert weight.grad.sum().isinf()
    assert weight.sum().isinf()


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("late", [0, 4])
def test_a_nan_from_the_optimizer_has_its_cause_and_the_weights_are_reported_lost(late, foreach):
    model = nn.Linear(2, 1, bias=False).half()
    # Its second element gets a zero gradient, and Adam's eps is zero in float16.
    spare = nn.Parameter(torch.ones(2).half())
    optimizer = torch.optim.Adam([model.weight, spare], foreach=foreach)

    def step(x, uses_spare):
        loss = model(x).sum() * 8
        (loss + spare[0] if uses_spare else loss).backward()
        optimizer.step()  # <- here
        optimizer.zero_grad()

    watched = watch(step)
    for _ in range(late):
        watched(torch.ones(2).half(), False)
    error = caught(watched, torch.ones(2).half(), True)
    assert error.step == late
    assert_born_in(error.report, step)
    assert "eps" in error.report.origin.advice
    assert "weights were overwritten, and could not be restored" in " ".join(error.report.notes)
    assert spare.isnan().tolist() == [False, True]


def test_an_overflow_of_a_weight_and_a_bad_line_after_the_optimizer_are_named():
    def overflows(weight, optimizer):
        (-weight).float().sum().backward()
        optimizer.step()  # <- here

    def normalizes(weight, optimizer):
        (0 * weight).sum().backward()
        optimizer.step()
        weight.detach().div_(weight.detach().std())  # <- here

    for step in (overflows, normalizes):
        weight = nn.Parameter(torch.full((2,), 65_000.0).half())
        error = caught(watch(step), weight, torch.optim.SGD([weight], 1000))
        assert_born_in(error.report, step)
        assert "weights were overwritten" in " ".join(error.report.notes)


def test_weights_that_an_earlier_optimizer_wrote_are_reported_as_not_restored():
    first, second = Run(), Run()

    @watch
    def step(x, y):
        first.step(x, y.abs() + 1)
        second.step(x, y)

    error = caught(step, *batches(1, bad=[0])[0])
    assert_born_in(error.report, distance)
    assert "could not be restored: first.model.0.weight" in " ".join(error.report.notes)
    assert "optimizer that had already stepped was not restored" in " ".join(error.report.notes)


def test_a_step_of_torch_func_is_judged_by_its_results():
    def step(weight, x, y):
        return weight - 0.1 * torch.func.grad(lambda w: distance(x @ w, y))(weight)

    watched, weight = watch(step), torch.ones(3, 2)
    for batch in batches(4):
        weight = watched(weight, *batch)
    error = caught(watched, weight, *batches(1, bad=[0])[0])
    assert (error.step, error.report.origin.op) == (4, "sqrt")
    assert not find_nonfinite(watched, *error.arguments).ok
