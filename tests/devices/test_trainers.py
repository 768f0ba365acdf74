"""`watch` on both trainers in float16 with a loss scaler, which they offer only on a GPU."""

import pytest
import torch
from torch import nn

import edgewise as ew

BAD_STEP, BATCH = 5, 2
# The trainers move the batches themselves.
pytestmark = pytest.mark.any_device


@pytest.fixture(autouse=True)
def data_is_made_on_the_host(gpu):
    with torch.device("cpu"):
        yield


def rows():
    return [{"x": torch.rand(4) * (-1 if i == BATCH * BAD_STEP else 1)} for i in range(24)]


def assert_stopped_in_time(error, layer):
    assert (error.step, error.report.origin.op) == (BAD_STEP, "sqrt")
    assert layer.weight.isfinite().all()


def test_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    state = pytest.importorskip("accelerate.state")

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            return {"loss": self.layer(x.sqrt()).square().mean()}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return None

    # accelerate keeps the device and the precision of the last Trainer for the whole process.
    state.AcceleratorState._reset_state(True)
    options = transformers.TrainingArguments(
        tmp_path,
        fp16=True,
        per_device_train_batch_size=BATCH,
        report_to=[],
        save_strategy="no",
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    trainer = ew.watch(InOrder(Model(), options, train_dataset=rows()))
    try:
        with pytest.raises(ew.NonfiniteError) as caught:
            trainer.train()
        assert trainer.accelerator.scaler.is_enabled()
    finally:
        state.AcceleratorState._reset_state(True)
    assert_stopped_in_time(caught.value, trainer.model.layer)


# Lightning gives advice as warnings, and warns of its own use of PyTorch.
@pytest.mark.filterwarnings("ignore::Warning:lightning")
def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def training_step(self, batch):
            assert batch["x"].is_cuda
            return self.layer(batch["x"].sqrt()).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cuda",
        devices=1,
        precision="16-mixed",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Model()
    with pytest.raises(ew.NonfiniteError) as caught:
        ew.watch(trainer).fit(model, torch.utils.data.DataLoader(rows(), BATCH))
    assert_stopped_in_time(caught.value, model.layer)
