"""What DDP and FSDP2 share. Each rank has a batch of its own."""

import torch
import torch.distributed as dist

from edgewise import find_nonfinite
from tests.stacks import bugs
from tests.stacks.networks import Network, examples, squared_error
from tests.stacks.promises import Run, assert_born_in, assert_training_is_unchanged
from tests.stacks.states import has_nan, torch_state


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

    def __init__(self, bug):
        self.network = Network(bug)
        self.model = self.distribute(self.network)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.batch = examples(seed=dist.get_rank())

    def step(self):
        return train_step, self.model, self.optimizer, *self.batch

    def forward(self):
        return squared_error, self.model, *self.batch

    def state(self):
        return torch_state(self.model, self.optimizer)


def assert_a_nan_on_one_rank_is_named_there_and_seen_by_the_other(build, phase, culprit):
    bug = bugs.NANS[phase] if dist.get_rank() == culprit else bugs.no_bug
    plain = build(bug)
    plain.train()
    assert has_nan(plain.state()), "the NaN does not reach this rank"

    def pause(run):
        run.network.bug = bug
        report = run.diagnose(find_nonfinite, run.step())
        run.network.bug = bugs.no_bug
        assert not report.ok, str(report)
        if dist.get_rank() == culprit:
            assert_born_in(report, bug, phase)

    assert_training_is_unchanged(build, pause)
