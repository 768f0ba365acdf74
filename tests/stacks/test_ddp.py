"""DistributedDataParallel on two gloo ranks."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.processes import isolated, join_ranks
from tests.stacks.promises import (
    GRADIENT_PROMISES,
    PRECISION_PROMISES,
    STEP_PROMISES,
    assert_right,
    check,
)
from tests.stacks.ranks import (
    Distributed,
    assert_a_nan_on_one_rank_is_named_there_and_seen_by_the_other,
    train_around,
)
from tests.stacks.states import assert_same_bits


class Replicated(Distributed):
    def distribute(self, network):
        return DistributedDataParallel(network)

    def train(self):
        loss = super().train()
        gradients = [torch.empty(2, 4) for _ in range(2)]
        dist.all_gather(gradients, self.network.last.weight.grad)
        # Each rank has its own batch, so only averaging makes them equal.
        torch.testing.assert_close(*gradients, rtol=0, atol=0, equal_nan=True)
        return loss


@isolated(ranks=2)
def test_a_step_is_diagnosed_by_every_rank():
    join_ranks()
    for assert_promise in [*STEP_PROMISES, *PRECISION_PROMISES]:
        assert_promise(Replicated)
    assert_a_nan_on_one_rank_is_named_there_and_seen_by_the_other(Replicated, "forward", 0)
    assert_a_nan_on_one_rank_is_named_there_and_seen_by_the_other(Replicated, "backward", 1)


@isolated(ranks=2)
def test_the_gradient_is_checked_by_every_rank_or_by_one_alone():
    rank = join_ranks()
    for assert_promise in GRADIENT_PROMISES:
        assert_promise(Replicated)

    def pause(run):
        if rank == 0:
            assert_right(run.diagnose(check, run.forward()))

    assert_same_bits(train_around(Replicated, lambda run: None), train_around(Replicated, pause))
