"""DistributedDataParallel on two gloo ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from edgewise import check_training
from tests.frameworks import check
from tests.processes import isolated, join_ranks
from tests.stacks.promises import PROMISES, assert_right, assert_training_is_unchanged
from tests.stacks.ranks import (
    Distributed,
    assert_a_nan_on_one_rank_is_named_there_and_seen_by_the_other,
)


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


def assert_one_rank_can_check_the_gradient_alone():
    def pause(run):
        if dist.get_rank() == 0:
            assert_right(run.diagnose(check, run.forward()))

    assert_training_is_unchanged(Replicated, pause)


def assert_check_training_finds_a_bypassed_wrapper():
    for bypasses in (False, True):
        with check_training() as training:
            network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
            model = DistributedDataParallel(network)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            torch.manual_seed(dist.get_rank())
            for _ in range(8):
                optimizer.zero_grad()
                (network if bypasses else model)(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()
        # Only the report of rank 0 has the comparison.
        if dist.get_rank() == 0:
            report = training.report
            kinds = [finding.kind for finding in report.findings]
            assert kinds == ["ranks disagree"] * bypasses, str(report)
            assert report.ok != bypasses, str(report)
            assert "stale gradients" in report.looked_for


# One test, since starting the ranks takes longer than the checks do.
@isolated(ranks=2)
def test_a_replicated_model_is_diagnosed():
    join_ranks()
    for assert_promise in PROMISES:
        assert_promise(Replicated)
    assert_a_nan_on_one_rank_is_named_there_and_seen_by_the_other(Replicated, "forward", 0)
    assert_a_nan_on_one_rank_is_named_there_and_seen_by_the_other(Replicated, "backward", 1)
    assert_one_rank_can_check_the_gradient_alone()
    assert_check_training_finds_a_bypassed_wrapper()
