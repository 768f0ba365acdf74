"""A plain step in PyTorch."""

import copy
import gc
import math
import weakref
from collections import deque
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from edgewise import find_nonfinite, watch
from tests.checks.watch.runs import (
    Run,
    assert_bad_batches_are_skipped,
    batches,
    caught,
    distance,
    trained,
)
from tests.core.diagnostics import Cases, assert_born_in, each
from tests.stacks.states import assert_same_bits, bits

RUNS = Cases([Run])


@RUNS.add
class Fused(Run):
    optimizer_options = (("fused", True),)


@RUNS.add
class Clipped(Run):
    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        super().update()


@RUNS.add
class ZeroedInPlaceAtTheEnd(Run):
    def step(self, x, y):
        self.loss(x, y).backward()
        self.update()
        self.optimizer.zero_grad(set_to_none=False)


@RUNS.add
class ScheduledFirst(Run):
    def step(self, x, y):
        self.optimizer.param_groups[0]["lr"] *= 0.9
        return super().step(x, y)


@RUNS.add
class WithClosure(Run):
    def step(self, x, y):
        def closure():
            self.optimizer.zero_grad()
            loss = self.loss(x, y)
            loss.backward()
            return loss

        return self.optimizer.step(closure).detach()


@RUNS.add
class SecondOrder(WithClosure):
    def make_optimizer(self):
        return torch.optim.LBFGS(self.model.parameters(), 0.1, max_iter=2)


@RUNS.add
class AccumulatedWithin(Run):
    def step(self, x, y):
        self.optimizer.zero_grad()
        for half in (slice(4), slice(4, 8)):
            self.loss(x[half], y[half]).backward()
        self.update()


@RUNS.add
class AccumulatedAcross(Run):
    def step(self, x, y):
        self.loss(x, y).backward()
        if self.count % 4 == 0:
            self.update()
            self.optimizer.zero_grad()


@RUNS.add
class TwoOptimizers(Run):
    def make_optimizer(self):
        self.other = torch.optim.SGD(self.model[3].parameters(), 0.1, momentum=0.9)
        return torch.optim.Adam(self.model[:3].parameters())

    def update(self):
        self.other.step()
        self.other.zero_grad()
        super().update()


@RUNS.add
class UpdatedByHand(Run):
    def step(self, x, y):
        self.model.zero_grad()
        self.loss(x, y).backward()
        for weight in self.model.parameters():
            weight.data -= 0.1 * weight.grad


@RUNS.add
class AccumulatedByHand(Run):
    def step(self, x, y):
        self.loss(x, y).backward()
        for weight in self.model.parameters() if self.count % 2 == 0 else ():
            weight.data.sub_(0.1 * weight.grad)
            weight.grad.zero_()


@RUNS.add
class DifferentiatedByHand(Run):
    def step(self, x, y):
        weights = list(self.model.parameters())
        gradients = torch.autograd.grad(self.loss(x, y), weights)
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients, strict=True):
                weight -= 0.1 * gradient


@RUNS.add
class Autocast(Run):
    def loss(self, x, y):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().loss(x, y)


@RUNS.add
class Checkpointed(Run):
    def loss(self, x, y):
        return distance(checkpoint(self.model, x.clone().requires_grad_(), use_reentrant=True), y)


@RUNS.add
class EditsItsBatch(Run):
    def loss(self, x, y):
        return super().loss(x.mul_(2), y)


@RUNS.add
class CatchesEverything(Run):
    def step(self, x, y):
        try:
            return super().step(x, y)
        except BaseException:
            return None


@RUNS.add
class Lazy(Run):
    def make_optimizer(self):
        self.model[0] = nn.LazyLinear(4)
        return super().make_optimizer()


@RUNS.add
class KeepsMore(Run):
    """What changes before the update, in ways that leave no trace on a tensor's version."""

    def __init__(self):
        super().__init__()
        self.model.register_buffer("codebook", torch.zeros(40_000))
        self.generator = torch.Generator(torch.get_default_device()).manual_seed(0)
        self.extra = [torch.zeros(3), deque(maxlen=2), {"seen": 0}, list(range(30_000))]

    def loss(self, x, y):
        self.model.codebook.data.add_(x.mean())
        self.extra[0].data = self.extra[0] + torch.rand(3, generator=self.generator)
        self.extra[1].append(self.count)
        self.extra[2]["seen"] += len(x)
        self.extra[3].append(self.count)
        return super().loss(x, y)

    def state(self):
        self.extra[3] = self.extra[3][-10:]
        return super().state()


@RUNS.add
class BehindAWeakProxy(Run):
    def __init__(self):
        super().__init__()
        self.step = partial(Run.step, weakref.proxy(self))


@RUNS.add
class AveragesAfterwards(Run):
    def __init__(self):
        super().__init__()
        self.average = copy.deepcopy(self.model).requires_grad_(False)
        self.extra = list(self.average.parameters())

    @torch.no_grad()
    def update(self):
        super().update()
        torch._foreach_lerp_(self.extra, list(self.model.parameters()), 0.1)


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


class Scaled(Run):
    first_scale = 2.0**16

    def __init__(self):
        super().__init__()
        self.scaler = torch.amp.GradScaler(torch.get_default_device().type, self.first_scale)

    def step(self, x, y):
        self.optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.float16):
            loss = self.loss(x, y)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def state(self):
        return super().state() | bits({"scaler": self.scaler.state_dict()})


class ScaledAndFused(Scaled):
    optimizer_options = (("fused", True),)


class ScaledTooHigh(Scaled):
    first_scale = 2.0**36


class NeedsAScaleBelowOne(Scaled):
    def loss(self, x, y):
        return super().loss(x, y) * 1e7


@each([Scaled, ScaledAndFused, ScaledTooHigh, NeedsAScaleBelowOne])
def test_steps_that_a_scaler_skips_are_no_alarm(case):
    data = batches(32, bad=[29])
    plain = case()
    expected, _ = trained(plain, plain.step, data)
    run = case()
    state, errors = trained(run, watch(run.step), data)
    assert not errors
    assert run.scaler.get_scale() < run.first_scale
    assert run.optimizer.state[run.model[0].weight]["step"] > 0
    assert_same_bits(state, expected)


@each([Scaled, ScaledAndFused])
def test_a_scaler_that_skips_every_step_is_an_alarm(case):
    run, data = case(), batches(8, bad=range(8))
    step = watch(run.step)
    assert not trained(run, step, data[:7])[1]
    before = run.state()
    error = caught(step, *data[7])
    assert_born_in(error.report, distance)
    assert "GradScaler has skipped 8 steps" in str(error)
    assert "be restored" not in " ".join(str(error).split())
    assert_same_bits(run.state(), before)


def test_a_bad_loss_is_an_alarm_under_a_scaler_too():
    run, (x, y) = Scaled(), batches(1)[0]
    step = watch(run.step)
    step(x, y)
    before = run.state()
    assert caught(step, x, y / 0 * 0).report.origin.argnum == 1
    assert_same_bits(run.state(), before)


class Counted(TorchDispatchMode):
    """The bytes that ops allocate, and how often a value is read."""

    bytes = reads = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.reads += func in (
            torch.ops.aten._local_scalar_dense.default,
            torch.ops.aten.equal.default,
        )
        is_new = not any(x.alias_info for x in func._schema.returns)
        self.bytes += result.nbytes if is_new and isinstance(result, torch.Tensor) else 0
        return result


@each([Run, TwoOptimizers, AccumulatedWithin, Scaled, AveragesAfterwards])
def test_a_step_costs_two_reads_and_no_copy_of_the_weights(case, monkeypatch):
    class Wide(case):
        def make_optimizer(self):
            self.model[2] = nn.Sequential(nn.Linear(4, 20_000), nn.Linear(20_000, 4))
            return super().make_optimizer()

    counts, tolist = [], torch.Tensor.tolist

    def counted_tolist(tensor):
        counts[-1].reads += 1
        # The mode of a default device would call this function once more.
        with torch._C.DisableTorchFunction():
            return tolist(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", counted_tolist)
    for wrap in (lambda step: step, watch):
        step = wrap(Wide().step)
        for batch in batches(5):
            counts.append(Counted())
            with counts[-1]:
                step(*batch)
    for number, (plain, watched) in enumerate(zip(counts[:5], counts[5:], strict=True)):
        # The first step also checks the gradients after each backward pass.
        assert 1 <= watched.reads - plain.reads <= (2 if number else 4)
        assert watched.bytes - plain.bytes < 20_000


def test_nothing_of_a_step_is_kept_alive_and_old_gradients_are_freed_within_it():
    run, freed = Run(), []

    @watch
    def step(x, y):
        old = weakref.ref(run.model[0].weight.grad) if run.count else lambda: None
        run.optimizer.zero_grad()
        freed.append(old() is None)
        run.step(x, y)

    gc.disable()
    try:
        for _ in range(5):
            x, y = batches(1)[0]
            step(x, y)
            batch, x = weakref.ref(x), None
            freed.append(batch() is None)
    finally:
        gc.enable()
    assert all(freed), freed
