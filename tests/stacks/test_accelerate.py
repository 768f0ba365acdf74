"""A loop of accelerate, which accumulates gradients over two batches."""

from functools import partial

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

from tests.stacks.networks import Network, examples, squared_error
from tests.stacks.promises import Run, each_promise
from tests.stacks.states import torch_state

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


class Accelerated(Run):
    def __init__(self, bug, precision):
        self.accelerator = Accelerator(
            cpu=True, mixed_precision=precision, gradient_accumulation_steps=2
        )
        model = Network(bug)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
        loader = DataLoader(TensorDataset(*examples(count=40)), batch_size=8, shuffle=True)
        self.model, self.optimizer, self.scheduler, loader = self.accelerator.prepare(
            model, optimizer, scheduler, loader
        )
        self.batches = iter(loader)
        self.batch = next(self.batches)

    def train_step(self, x, y):
        with self.accelerator.accumulate(self.model):
            loss = squared_error(self.model, x, y)
            self.accelerator.backward(loss)
            if self.accelerator.sync_gradients:
                self.accelerator.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return loss.detach()

    def train(self):
        loss = super().train()
        self.batch = next(self.batches)
        return loss

    def step(self):
        return self.train_step, *self.batch

    def forward(self):
        # The predictions, since lost digits move an untrained loss no more than bfloat16 does.
        return self.model, self.batch[0]

    def state(self):
        progress = self.accelerator.step, self.accelerator.sync_gradients
        return torch_state(self.model, self.optimizer, self.scheduler), progress


@pytest.mark.sweep("precision")
@each_promise
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_a_prepared_model_is_diagnosed(precision, assert_promise):
    assert_promise(partial(Accelerated, precision=precision))
