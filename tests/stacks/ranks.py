"""What DDP and FSDP2 share. Each rank has a batch of its own."""

import torch
import torch.distributed as dist

from edgewise import find_nonfinite
from tests.stacks import faults
from tests.stacks.networks import Network, examples, squared_error
from tests.stacks.promises import Run, assert_born_in
from tests.stacks.states import assert_same_bits, bits, has_nan, torch_state


def train_step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = squared_error(model, x, y)
    loss.backward()
    optimizer.step()
    return loss.detach()


class Distributed(Run):
    """A subclass has `distribute(network)`."""

    # Gradients are exchanged by the step's own call of `backward`.
    takes_grad = False

    def __init__(self, fault):
        self.network = Network(fault)
        self.model = self.distribute(self.network)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.batch = examples(seed=dist.get_rank())

    def step(self):
        return train_step, self.model, self.optimizer, *self.batch

    def forward(self):
        return squared_error, self.model, *self.batch

    def state(self):
        return torch_state(self.model, self.optimizer)


def train_around(build, pause):
    torch.manual_seed(0)
    run = build(faults.no_fault)
    run.train()
    pause(run)
    return bits([[run.train() for _ in range(3)], run.state()])


def assert_a_nan_on_one_rank_is_named_there_and_seen_by_the_other(build, phase, culprit):
    fault = faults.NANS[phase] if dist.get_rank() == culprit else faults.no_fault
    plain = build(fault)
    plain.train()
    assert has_nan(plain.state()), "the NaN does not reach this rank"

    def pause(run):
        run.network.fault = fault
        report = run.diagnose(find_nonfinite, run.step())
        run.network.fault = faults.no_fault
        assert not report.ok, str(report)
        if dist.get_rank() == culprit:
            assert_born_in(report, fault, phase)

    assert_same_bits(train_around(build, lambda run: None), train_around(build, pause))
