"""Variants of `Run`: the many ways in which people write a PyTorch training step."""

import copy
import weakref
from collections import deque
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.checks.watch.runs import (
    Run,
    distance,
)
from tests.core.diagnostics import Cases
from tests.stacks.states import bits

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


# Not in `RUNS`, since a GradScaler skips a bad batch by itself.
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
