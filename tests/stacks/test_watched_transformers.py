"""`watch` in the Trainer of transformers."""

import copy
import warnings
from functools import partial

import pytest
import torch
import transformers

from edgewise import find_nonfinite, watch
from tests.checks.watch.runs import caught, distance
from tests.core.diagnostics import assert_born_in
from tests.stacks import bugs
from tests.stacks.networks import Network
from tests.stacks.states import assert_same_bits, bits
from tests.stacks.watched import data, state_of

with warnings.catch_warnings():
    # The Trainer imports peft.
    warnings.filterwarnings("ignore", "Support for Transformers < 5", FutureWarning)
    from transformers import Trainer

pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate"),
    # After a step that a scaler skips.
    pytest.mark.filterwarnings(r"ignore:Detected call of `lr_scheduler.step\(\)`"),
]


class Regressor(Network):
    def __init__(self):
        super().__init__(bugs.no_bug)

    def forward(self, x, labels):
        return {"loss": distance(super().forward(x), labels)}


class InOrder(Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class States(transformers.TrainerCallback):
    def __init__(self):
        self.before = []

    def on_step_begin(self, *args, model, optimizer, lr_scheduler, **kwargs):
        self.before.append(state_of(model, optimizer, lr_scheduler))


def trainer_of(folder, rows, model=Regressor, scale=None, **options):
    torch.manual_seed(0)
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "learning_rate": 0.01}
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, **(defaults | quiet | options))
    if isinstance(rows, tuple):
        rows = [{"x": x, "labels": y} for x, y in zip(*rows, strict=True)]
    trainer = InOrder(model(), arguments, train_dataset=rows, callbacks=[states := States()])
    trainer.states = states
    if scale:
        # accelerate makes one only for a GPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", scale)
        trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, "fp16"
    return trainer


def final_state(trainer):
    return state_of(trainer.model, trainer.optimizer, trainer.lr_scheduler)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_transformers_is_unchanged_until_the_bad_step_and_is_then_as_before_it(
    tmp_path, accumulation, bf16
):
    make = partial(trainer_of, tmp_path, gradient_accumulation_steps=accumulation, bf16=bf16)
    (plain := make(data())).train()
    expected = final_state(plain)
    healthy = make(data())
    assert watch(watch(healthy)) is healthy
    healthy.train()
    assert_same_bits(final_state(healthy), expected)

    trainer = watch(make(data(bad=[29])))
    error = caught(trainer.train)
    assert error.step == trainer.state.global_step == 7 // accumulation
    assert_born_in(error.report, distance)
    assert error.report.origin.reaches == "the gradient of model.first.weight"
    assert len(error.arguments) == accumulation
    assert error.arguments[7 % accumulation]["labels"][1, 0] == 0
    assert ("arguments[1]" in str(error)) == (accumulation == 3)
    assert_same_bits(final_state(trainer), plain.states.before[error.step])
    assert all(weight.grad is None for weight in trainer.model.parameters())
    assert not find_nonfinite(trainer.model, kwargs=error.arguments[7 % accumulation], grad=True).ok

    trainer.train_dataset = healthy.train_dataset
    assert trainer.train().global_step == 12 // accumulation


def test_transformers_goes_on_as_the_error_says_and_a_plain_train_restarts(tmp_path):
    make = partial(trainer_of, save_strategy="steps", save_steps=5)
    (plain := make(tmp_path / "plain", data())).train()
    trainer = watch(make(tmp_path / "watched", data(bad=[29])))
    error = caught(trainer.train)
    assert "train(resume_from_checkpoint=True)" in " ".join(str(error).split())
    assert error.find_rows(trainer.train_dataset) == [28, 29, 30, 31]
    trainer.train_dataset[29] = plain.train_dataset[29]
    trainer.train(resume_from_checkpoint=True)
    assert_same_bits(bits(trainer.model.state_dict()), bits(plain.model.state_dict()))

    trainer = watch(make(tmp_path / "restarted", data(bad=[29])))
    caught(trainer.train)
    weights, trainer.states.before = bits(trainer.model.state_dict()), []
    rates = []

    class First(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, lr_scheduler, **kwargs):
            rates.append((state.global_step, lr_scheduler.get_last_lr()[0]))
            assert state.global_step or bits(model.state_dict()) == weights

    trainer.add_callback(First())
    assert caught(trainer.train).step == 7
    assert rates[0] == (0, 0.01)


def test_a_copy_of_a_watched_trainer_trains_its_own_model(tmp_path):
    original = watch(trainer_of(tmp_path, data(bad=[29])))
    clone, before = copy.deepcopy(original), bits(original.model.state_dict())
    assert caught(clone.train).step == 7
    assert_same_bits(bits(original.model.state_dict()), before)
    assert original.optimizer is None


def test_transformers_with_a_scaler_skips_in_silence_but_not_for_ever(tmp_path):
    make = partial(trainer_of, tmp_path, scale=2.0**20, num_train_epochs=2)
    (plain := make(data(bad=[29]))).train()
    expected = final_state(plain)
    (trainer := watch(make(data(bad=[29])))).train()
    assert trainer.accelerator.scaler.get_scale() < 2**19
    assert_same_bits(final_state(trainer), expected)

    error = caught(watch(make(data(bad=range(48)))).train)
    assert_born_in(error.report, distance)
    assert "skipped 8 steps" in str(error)
    assert "be restored" not in " ".join(str(error).split())


def llama(dtype=torch.float32):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config).to(dtype)


TOKENS = [{"input_ids": row, "labels": row} for row in torch.arange(96).reshape(16, 6) % 20]


def test_a_language_model_with_checkpoints_stops_at_a_batch_with_no_label(tmp_path):
    rows = [row | {"labels": torch.full((6,), -100)} for row in TOKENS[:4]]
    # Later releases of transformers 5 rename the argument.
    is_renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
    name = "activation_checkpointing" if is_renamed else "gradient_checkpointing"
    options = {name: True, f"{name}_kwargs": {"use_reentrant": True}}
    error = caught(watch(trainer_of(tmp_path, TOKENS + rows, llama, **options)).train)
    assert (error.step, error.report.origin.reaches) == (4, "the loss")
    assert "transformers" in error.report.origin.filename


def test_adam_in_float16_is_named_in_transformers(tmp_path):
    trainer = trainer_of(tmp_path, TOKENS, partial(llama, torch.float16), optim="adamw_torch")
    error = caught(watch(trainer).train)
    assert error.step == 0
    assert "eps" in error.report.origin.advice
    assert "optimizer.step(" in error.report.origin.source
    assert "weights were overwritten, and could not be restored" in " ".join(error.report.notes)
