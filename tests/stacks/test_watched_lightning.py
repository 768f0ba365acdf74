"""`watch` in the Trainer of Lightning."""

import pickle

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, TensorDataset

from edgewise import NonfiniteError, watch
from tests.checks.watch.runs import distance
from tests.core.diagnostics import assert_born_in
from tests.stacks import bugs
from tests.stacks.lightning_warnings import LIGHTNING_WARNINGS
from tests.stacks.networks import Network
from tests.stacks.states import assert_same_bits, bits
from tests.stacks.watched import data, state_of

pytestmark = [
    *LIGHTNING_WARNINGS,
    # After a step that a scaler skips.
    pytest.mark.filterwarnings(r"ignore:Detected call of `lr_scheduler.step\(\)`"),
]


class Steps:
    def __init__(self, by_hand=False):
        super().__init__()
        self.network, self.before = Network(bugs.no_bug), {}
        self.automatic_optimization = not by_hand

    def training_step(self, batch):
        loss = distance(self.network(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
            self.lr_schedulers().step()
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_batch_start(self, batch, batch_idx):
        self.before.setdefault(self.global_step, self.state())

    def state(self):
        trainer = self.trainer
        return state_of(self, trainer.optimizers[0], trainer.lr_scheduler_configs[0].scheduler)


class Module(Steps, lightning.LightningModule):
    pass


class OldModule(Steps, pytorch_lightning.LightningModule):
    pass


def fit(rows, wrap=watch, by_hand=False, scale=None, package=lightning, ckpt_path=None, **options):
    """The module, and the error if there was one."""
    torch.manual_seed(0)
    module = (Module if package is lightning else OldModule)(by_hand)
    if scale:
        options["plugins"] = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale))
    off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    options = {"accelerator": "cpu", "max_epochs": 2, **dict.fromkeys(off, False), **options}
    try:
        wrap(package.Trainer(**options)).fit(
            module, DataLoader(TensorDataset(*rows), 4), ckpt_path=ckpt_path
        )
    except NonfiniteError as error:
        return module, error
    return module, None


WAYS = {
    "plain": {},
    "accumulated": {"accumulate_grad_batches": 5, "gradient_clip_val": 1.0},
    "bfloat16": {"accumulate_grad_batches": 3, "precision": "bf16-mixed"},
    "by hand": {"by_hand": True},
    "pytorch_lightning": {"package": pytorch_lightning},
    "pickled": {"wrap": lambda trainer: pickle.loads(pickle.dumps(watch(trainer)))},
}


@pytest.mark.parametrize("options", WAYS.values(), ids=list(WAYS))
def test_lightning_is_unchanged_until_the_bad_step_and_is_then_as_before_it(options):
    plain, _ = fit(data(), **options | {"wrap": lambda trainer: trainer})
    expected, logged = plain.state(), bits(plain.trainer.callback_metrics)
    healthy, error = fit(data(), **options)
    assert error is None
    assert_same_bits(healthy.state(), expected)
    assert_same_bits(bits(healthy.trainer.callback_metrics), logged)

    accumulation = options.get("accumulate_grad_batches", 1)
    module, error = fit(data(bad=[29]), **options)
    assert error.step == module.trainer.global_step == 7 // accumulation
    assert_born_in(error.report, distance)
    assert len(error.arguments) == accumulation
    assert error.arguments[7 % accumulation][1][1, 0] == 0
    assert "be restored" not in " ".join(str(error).split())
    assert "iterator" not in str(error)
    assert_same_bits(module.state(), plain.before[error.step])


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before the epoch")
def test_lightning_goes_on_as_the_error_says_and_a_plain_fit_restarts(tmp_path):
    module, error = fit(data(bad=[29]))
    assert "ckpt_path=path" in str(error)
    assert error.find_rows(TensorDataset(*data(bad=[29]))) == [28, 29, 30, 31]
    module.trainer.save_checkpoint(tmp_path / "before.ckpt")
    resumed, error = fit(data(), ckpt_path=tmp_path / "before.ckpt")
    assert (error, min(resumed.before)) == (None, 7)
    # Lightning's checkpoints do not hold the RNG state, which is at the path /1.
    first, expected = (
        {k: v for k, v in x.before[7].items() if k != "/1"} for x in (resumed, module)
    )
    assert_same_bits(first, expected)

    module.before.clear()
    module.trainer.fit_loop.max_epochs = 1
    module.trainer.fit(module, DataLoader(TensorDataset(*data()), 4))
    assert module.lr_schedulers().last_epoch == len(module.before) < module.trainer.global_step


@pytest.mark.parametrize("accumulation", [1, 2])
def test_lightning_with_a_scaler_skips_in_silence_but_not_for_ever(accumulation):
    options = {"scale": 2.0**20, "accumulate_grad_batches": accumulation}
    expected = fit(data(bad=[29]), lambda trainer: trainer, **options)[0].state()
    module, error = fit(data(bad=[29]), **options)
    assert error is None
    assert module.trainer.precision_plugin.scaler.get_scale() < 2**19
    assert_same_bits(module.state(), expected)

    module, error = fit(data(bad=range(48)), **options)
    assert_born_in(error.report, distance)
    assert "skipped 8 steps" in str(error)
    assert error.step == module.trainer.global_step == 7


def test_adam_in_float16_is_named_in_lightning():
    x, y = data()
    _, error = fit((x * torch.tensor([0, 1, 1]), y), precision="16-true")
    assert error.step == 0
    assert "eps" in error.report.origin.advice
    assert "weights were overwritten, and could not be restored" in " ".join(error.report.notes)
