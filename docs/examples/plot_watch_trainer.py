"""
Catch a bad batch in a transformers Trainer (PyTorch)
=====================================================

A ``Trainer`` leaves a NaN loss out of its log, so a run can go on for hours with weights that are
all NaN. Watch the trainer, and it stops at the bad step, with the batch in hand and the weights
intact. This example also needs ``pip install transformers accelerate``.

The guide to :doc:`hunting a NaN </guides/hunt-a-nan>` has the usual causes.
"""

# sphinx_gallery_needs = ["transformers", "accelerate"]

import tempfile

import matplotlib.pyplot as plt
import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

import edgewise as ew

torch.manual_seed(0)
tokens = torch.randint(1, 16, (320, 6))
ratings = tokens.float().mean(-1) / 4
ratings[200] = torch.nan  # an empty cell in a spreadsheet
rows = [{"input_ids": x, "labels": y} for x, y in zip(tokens, ratings, strict=True)]


def make_trainer(rows, folder):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 32, "num_labels": 1}
    config = BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        learning_rate=0.02,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=torch.get_default_device().type == "cpu",
        dataloader_pin_memory=False,
    )
    trainer = Trainer(BertForSequenceClassification(config), arguments, train_dataset=rows)
    trainer.remove_callback(PrinterCallback)
    return trainer


def is_sound(trainer):
    return all(weight.isfinite().all() for weight in trainer.model.parameters())


with tempfile.TemporaryDirectory() as folder:
    watched = ew.watch(make_trainer(rows, folder))
    try:
        watched.train()
    except ew.NonfiniteError as error:
        bad = error

print(bad)

labels = torch.cat([batch["labels"] for batch in bad.arguments])
ew.claim(
    f"The trainer stops after {bad.step} steps. One of the {len(labels)} labels of the next is "
    "NaN, and the weights are still finite.",
    labels.isnan().sum() == 1 and is_sound(watched) and bad.step == watched.state.global_step,
)

# %%
# The trainer has shuffled the rows. The error finds the bad one in the dataset by its values.

bad_rows = bad.find_rows(rows)
ew.claim(f"The bad row is number {bad_rows[0]}.", bad_rows == [200])

# %%
# For comparison, train on the same rows with no watch, and then without the bad row.

with tempfile.TemporaryDirectory() as folder:
    unwatched = make_trainer(rows, folder)
    unwatched.train()
    good_rows = [row for i, row in enumerate(rows) if i not in bad_rows]
    mended = ew.watch(make_trainer(good_rows, folder))
    mended.train()


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


# sphinx_gallery_alt_text = "Unwatched, the logged loss drops to zero after the bad step."
figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
axes.plot(losses_of(mended), label="without the bad row", linewidth=3, color="lightgray")
axes.plot(losses_of(unwatched), label="unwatched")
axes.axvline(bad.step, color="red", linestyle=":", label="where watch stops")
axes.set(xlabel="step", ylabel="logged loss", title="A ruined run logs a perfect loss")
axes.set_yscale("symlog", linthresh=0.01)
axes.legend()
plt.show()

ew.claim(
    "Unwatched, it logs a loss of zero after that step, and ends with NaN in its weights. Up to "
    "there its losses are those of the watched run.",
    set(losses_of(unwatched)[bad.step + 1 :]) == {0}
    and not is_sound(unwatched)
    and losses_of(unwatched)[: bad.step] == losses_of(watched),
    device="cpu",
)
ew.claim("Without that row, the run gets through.", is_sound(mended) and losses_of(mended)[-1] > 0)
