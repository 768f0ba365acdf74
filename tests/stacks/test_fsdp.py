"""FSDP2 on a CPU mesh of two gloo ranks."""

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.processes import isolated, join_ranks
from tests.stacks.faults import no_fault
from tests.stacks.promises import GRADIENT_PROMISES, STEP_PROMISES, check
from tests.stacks.ranks import (
    Distributed,
    assert_a_nan_on_one_rank_is_named_there_and_seen_by_the_other,
)


class Sharded(Distributed):
    def distribute(self, network):
        mesh = init_device_mesh("cpu", (2,))
        for module in (network.first, network.last, network):
            fully_shard(module, mesh=mesh)
        assert network.first.weight.to_local().shape == (2, 3)
        return network


@isolated(ranks=2)
def test_a_step_is_diagnosed_by_every_rank():
    join_ranks()
    for assert_promise in STEP_PROMISES:
        assert_promise(Sharded)
    assert_a_nan_on_one_rank_is_named_there_and_seen_by_the_other(Sharded, "forward", 0)
    assert_a_nan_on_one_rank_is_named_there_and_seen_by_the_other(Sharded, "backward", 1)


@isolated(ranks=2)
def test_the_gradient_is_checked_for_the_gathered_parameters():
    join_ranks()
    for assert_promise in GRADIENT_PROMISES:
        assert_promise(Sharded)

    run = Sharded(no_fault)
    report = run.diagnose(check, run.forward())
    shapes = {array.path: array.shape for array in report.checked}
    assert shapes == {name: p.shape for name, p in run.model.named_parameters()}, str(report)
