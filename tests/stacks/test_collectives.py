"""What each diagnostic can say of a step that communicates, on two ranks or two devices."""

from functools import partial

import jax
import jax.numpy as jnp
import torch
import torch.distributed as dist
from jax.sharding import NamedSharding, PartitionSpec
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import edgewise as ew
from tests.cases.casebook import marked_lines
from tests.core.diagnostics import assert_ok, lines_of
from tests.processes import isolated, join_ranks
from tests.stacks.bugs import lost_digits, upcast


def total(x):
    sines = x.sin()
    dist.all_reduce(sines)
    return sines


def step_of(model):
    def step(x):
        loss = model(x).square().sum()
        loss.backward()
        return loss

    return step


def too_large(x):
    return 1.1 * x  # <- here


def assert_stopped_at_a_collective(report):
    assert not report.ok
    assert any("communicates with other ranks" in x.reason for x in report.unchecked), str(report)


def assert_inaccurate_with_no_line(step, x):
    report = ew.find_precision_loss(lambda x: step(lost_digits(x)), x)
    assert_stopped_at_a_collective(report)
    assert not report.culprits, str(report)


def assert_a_difference_on_one_rank_is_named_there(step, x):
    is_culprit = dist.get_rank() == 1
    report = ew.find_divergence(step, lambda x: step(too_large(x) if is_culprit else x), x)
    assert report.verdict == "different", str(report)
    assert (lines_of(*report.suspects[:1]) == marked_lines(too_large)) == is_culprit, str(report)


def assert_only_one_rank_sees_a_difference(x, **changes):
    def step(x, scale=1, length=2):
        return {"total": scale * total(x), "tokens": list(range(length))}

    is_culprit = dist.get_rank() == 1
    report = ew.find_divergence(step, partial(step, **changes) if is_culprit else step, x)
    assert report.verdict == ("different" if is_culprit else "undecided"), str(report)
    assert ("another rank" in str(report)) != is_culprit, str(report)
    assert_ranks_are_in_step()


def assert_own_collectives(x):
    # The other rank does not answer, so anything that these sent would spoil the next sum.
    if dist.get_rank() == 0:
        weight = x.clone().requires_grad_()
        assert_stopped_at_a_collective(ew.check_grad(total, weight, raise_exception=False))
        assert_stopped_at_a_collective(ew.find_perturbation(total, x))
    assert_ranks_are_in_step()
    assert_ok(ew.find_promotions(total, x))
    report = ew.find_promotions(lambda x: upcast(total(x)), x)
    assert lines_of(*report.promotions) == marked_lines(upcast), str(report)
    assert_ok(ew.find_precision_loss(total, x))
    assert_inaccurate_with_no_line(total, x)
    assert_ok(ew.find_divergence(total, total, x))
    assert_a_difference_on_one_rank_is_named_there(total, x)
    assert_only_one_rank_sees_a_difference(x, scale=1.1)
    assert_only_one_rank_sees_a_difference(x, length=3)


def assert_ddp(x):
    step = step_of(DistributedDataParallel(nn.Linear(4, 2)))
    assert_ok(ew.find_divergence(step, step, x))
    assert_a_difference_on_one_rank_is_named_there(step, x)


def assert_fsdp(x):
    step = step_of(fully_shard(nn.Linear(4, 2), mesh=init_device_mesh("cpu", (2,))))
    loss = step(x)
    assert_ok(ew.find_divergence(step, step, x))
    assert_ok(ew.find_precision_loss(step, x))
    assert_stopped_at_a_collective(ew.find_perturbation(step, x))
    assert_inaccurate_with_no_line(step, x)
    assert_a_difference_on_one_rank_is_named_there(step, x)
    assert step(x).equal(loss)


def assert_ranks_are_in_step():
    number = torch.tensor(1.0 + dist.get_rank())
    dist.all_reduce(number)
    assert number == 3


def assert_an_index_starts_with_the_device():
    mesh, spec = jax.make_mesh((2,), ("batch",)), PartitionSpec("batch")
    x = jnp.ones(6).at[5].set(-1)
    sharded = jax.shard_map(jnp.log, mesh=mesh, in_specs=spec, out_specs=spec)
    report = ew.find_nonfinite(sharded, jax.device_put(x, NamedSharding(mesh, spec)))
    assert report.origin.index == (1, 2), str(report)
    report = ew.find_nonfinite(jax.pmap(jnp.log), x.reshape(2, 3))
    assert report.origin.index == (1, 2), str(report)


@isolated(ranks=2, devices=2)
def test_each_diagnostic_says_what_it_can_and_keeps_the_ranks_in_step():
    """One test, since starting the processes takes longer than all that they check."""
    rank = join_ranks()
    x = torch.tensor([[0.1, 0.3, 0.6, 0.9]]) + rank
    for assert_case in (assert_own_collectives, assert_ddp, assert_fsdp):
        assert_case(x)
        assert_ranks_are_in_step()
    if rank == 0:
        assert_an_index_starts_with_the_device()
