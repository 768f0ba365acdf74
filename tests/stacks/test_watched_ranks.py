"""`watch` on two gloo ranks."""

import os
import tempfile
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from edgewise import watch
from tests.checks.watch.runs import Run, batches, caught, distance, trained
from tests.core.diagnostics import assert_born_in
from tests.processes import isolated, join_ranks
from tests.stacks.states import assert_same_bits
from tests.stacks.watched import data


class Replicated(Run):
    def make_optimizer(self):
        self.model = DistributedDataParallel(self.model)
        return super().make_optimizer()


class Accumulating(Replicated):
    def step(self, x, y):
        is_last = self.count % 3 == 2
        with nullcontext() if is_last else self.model.no_sync():
            self.loss(x, y).backward()
        if is_last:
            self.update()
            self.optimizer.zero_grad()


class Sharded(Run):
    def make_optimizer(self):
        fully_shard(self.model, mesh=init_device_mesh("cpu", (2,)))
        return super().make_optimizer()


class Scaled(Replicated):
    def __init__(self):
        super().__init__()
        self.scaler = torch.amp.GradScaler("cpu", 2.0**10)

    def step(self, x, y):
        self.optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = self.loss(x, y)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


def assert_began_on(error, culprit, bug=distance):
    assert f"rank {culprit}" in str(error), str(error)
    assert f"rank {1 - culprit}" not in str(error), str(error)
    assert not error.report.ok
    if dist.get_rank() == culprit:
        assert_born_in(error.report, bug)


def own_batches(bad_on=()):
    rank = dist.get_rank()
    own = batches(7, [step for step, culprit in bad_on if culprit == rank])
    return [(x + rank, y) for x, y in own]


@isolated(ranks=2)
def test_every_rank_raises_at_the_same_step_and_continues_as_without_the_bad_batch():
    rank = join_ranks()
    for case in (Replicated, Accumulating, Sharded):
        plain = case()
        clean = [batch for step, batch in enumerate(own_batches()) if step not in (0, 5)]
        expected, _ = trained(plain, plain.step, clean)
        run = case()
        state, errors = trained(run, watch(run.step), own_batches([(0, 0), (5, 1)]))
        assert [error.step for error in errors] == [0, 4], case
        assert_began_on(errors[0], 0)
        assert_began_on(errors[1], 1)
        assert_same_bits(state, expected)

    class OnlyTheLoss(Replicated):
        def loss(self, x, y):
            return super().loss(x, y) + torch.tensor(1.0 - rank).log()  # <- here

    error = caught(watch(OnlyTheLoss().step), *own_batches()[0])
    assert_began_on(error, 1, OnlyTheLoss.loss)

    # A scaler skips on both ranks what goes bad on one, and that is an alarm only if it lasts.
    plain, own = Scaled(), own_batches([(3, 1)])
    expected, _ = trained(plain, plain.step, own)
    run = Scaled()
    state, errors = trained(run, step := watch(run.step), own)
    assert (errors, run.scaler.get_scale()) == ([], 2.0**9)
    assert_same_bits(state, expected)
    (error,) = trained(run, step, [own[3]] * 8)[1]
    assert_began_on(error, 1)

    run = Replicated()
    step = watch(run.step)
    with run.model.join():
        assert not trained(run, step, own_batches()[: 2 + rank])[1]


@isolated(ranks=2)
def test_every_rank_of_a_trainer_raises():
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    from tests.stacks.test_watched_lightning import fit
    from tests.stacks.test_watched_transformers import trainer_of

    rank = join_ranks()
    # As torchrun sets them. The group is there already, so nothing connects to the address.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")

    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(folder, data(bad=[21]), gradient_accumulation_steps=2, bf16=True)
        error = caught(watch(trainer).train)
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    assert error.step == 1
    assert_began_on(error, 1)

    strategy = DDPStrategy(cluster_environment=TorchElasticEnvironment())
    options = {"accumulate_grad_batches": 2, "precision": "bf16-mixed"}
    _, error = fit(data(bad=[47]), strategy=strategy, devices=2, **options)
    gathered = [None, None]
    has_bad_row = any((y[:, 0] == 0).any() for _, y in error.arguments)
    dist.all_gather_object(gathered, (error.step, has_bad_row))
    assert gathered[0][0] == gathered[1][0]
    assert_began_on(error, [has_it for _, has_it in gathered].index(True))
