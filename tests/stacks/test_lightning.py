"""A LightningModule in the middle of `Trainer.fit`, and a loop of Fabric."""

from functools import partial

import lightning
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset

from edgewise import find_nonfinite, find_promotions
from tests.core.diagnostics import assert_ok
from tests.frameworks import check
from tests.stacks import bugs
from tests.stacks.lightning_warnings import LIGHTNING_WARNINGS
from tests.stacks.networks import Network, examples, squared_error
from tests.stacks.promises import (
    Run,
    assert_born_in,
    assert_right,
    assert_upcast,
    assert_wrong_in,
    each_promise,
)
from tests.stacks.states import assert_same_bits, bits, left_as_it_was, torch_state

pytestmark = LIGHTNING_WARNINGS


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = Network(bugs.no_bug)
        self.error = torchmetrics.MeanAbsoluteError()
        self.losses = []

    def training_step(self, batch, batch_idx):
        x, y = batch
        predictions = self.network(x)
        loss = torch.nn.functional.mse_loss(predictions, y)
        self.error(predictions, y)
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("error", self.error, on_step=True, on_epoch=True)
        self.losses.append(loss.detach())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def state(self):
        trainer = self.trainer
        return {
            "training": torch_state(
                self, trainer.optimizers[0], trainer.lr_scheduler_configs[0].scheduler
            ),
            "metric": (self.error.metric_state, self.error.update_count),
            "losses": self.losses,
            "step": trainer.global_step,
        }


class Pause(lightning.Callback):
    def __init__(self, pause):
        self.pause = pause
        self.count = 0
        self.logged = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 1:
            with left_as_it_was(module.state):
                self.pause(module, batch, batch_idx)
            self.count += 1

    def on_train_epoch_end(self, trainer, module):
        self.logged.append(bits(trainer.callback_metrics))


def fit_around(pause):
    torch.manual_seed(0)
    module, callback = Regressor(), Pause(pause)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(TensorDataset(*examples(count=24)), batch_size=8, shuffle=True))
    assert callback.count == 1
    first, second = callback.logged
    assert "/error_epoch" in first
    return bits(module.state()) | {"first epoch": first, "second epoch": second}


def assert_fit_is_unchanged(pause):
    assert_same_bits(fit_around(lambda *args: None), fit_around(pause))


def test_a_healthy_training_step_is_ok_and_leaves_the_run_unchanged():
    def pause(module, *args):
        assert_ok(find_nonfinite(module.training_step, *args, grad=True))
        assert_ok(find_promotions(module.training_step, *args))

    assert_fit_is_unchanged(pause)


def test_a_correct_gradient_passes_and_leaves_the_run_unchanged():
    assert_fit_is_unchanged(lambda module, *args: assert_right(check(module.training_step, *args)))


@pytest.mark.parametrize("phase", bugs.NANS)
def test_a_nan_is_traced_to_its_line_and_reaches_no_log(phase):
    def pause(module, *args):
        with bugs.plant(bugs.NANS[phase], module.network.first):
            report = find_nonfinite(module.training_step, *args, grad=True)
        assert_born_in(report, bugs.NANS[phase], phase)

    assert_fit_is_unchanged(pause)


def test_a_wrong_rule_is_named_with_the_weights_before_it():
    def pause(module, *args):
        with bugs.plant(bugs.wrong_gradient, module.network.first):
            assert_wrong_in(check(module.training_step, *args), "first")

    assert_fit_is_unchanged(pause)


def test_an_upcast_is_named():
    def pause(module, *args):
        with bugs.plant(bugs.upcast, module.network.first):
            assert_upcast(find_promotions(module.training_step, *args))

    assert_fit_is_unchanged(pause)


class WithFabric(Run):
    def __init__(self, bug, precision):
        self.fabric = lightning.Fabric(accelerator="cpu", devices=1, precision=precision)
        model = Network(bug)
        self.model, self.optimizer = self.fabric.setup(model, torch.optim.AdamW(model.parameters()))

    def train_step(self, x, y):
        self.optimizer.zero_grad()
        loss = squared_error(self.model, x, y)
        self.fabric.backward(loss)
        self.optimizer.step()
        return loss.detach()

    def step(self):
        return self.train_step, *examples()

    def forward(self):
        return squared_error, self.model, *examples()

    def state(self):
        return torch_state(self.model, self.optimizer)


@pytest.mark.sweep("precision")
@each_promise
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_model_set_up_by_fabric_is_diagnosed(precision, assert_promise):
    assert_promise(partial(WithFabric, precision=precision))
