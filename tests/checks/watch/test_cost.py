"""What a watched PyTorch step costs in synchronizations and memory."""

import gc
import weakref

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from edgewise import watch
from tests.checks.watch.runs import (
    Run,
    batches,
)
from tests.checks.watch.variants import (
    AccumulatedWithin,
    AveragesAfterwards,
    Scaled,
    TwoOptimizers,
)
from tests.core.diagnostics import each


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
