"""FSDP2 on a CPU mesh of two gloo ranks."""

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.frameworks import check
from tests.processes import isolated, join_ranks
from tests.stacks.bugs import no_bug
from tests.stacks.promises import GRADIENT_PROMISES, STEP_PROMISES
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


def assert_the_gradient_is_checked_for_the_gathered_parameters():
    run = Sharded(no_bug)
    report = run.diagnose(check, run.forward())
    shapes = {array.path: array.shape for array in report.checked}
    assert shapes == {name: p.shape for name, p in run.model.named_parameters()}, str(report)


# One test, since starting the ranks takes longer than the checks do.
@isolated(ranks=2)
def test_a_sharded_model_is_diagnosed():
    join_ranks()
    for assert_promise in [*STEP_PROMISES, *GRADIENT_PROMISES]:
        assert_promise(Sharded)
    assert_a_nan_on_one_rank_is_named_there_and_seen_by_the_other(Sharded, "forward", 0)
    assert_a_nan_on_one_rank_is_named_there_and_seen_by_the_other(Sharded, "backward", 1)
    assert_the_gradient_is_checked_for_the_gathered_parameters()
