"""The diagnostics on a step in the middle of `Trainer.train`."""

import pytest
import transformers

from edgewise import find_nonfinite, find_promotions
from tests.core.diagnostics import assert_ok
from tests.frameworks import check
from tests.stacks import bugs
from tests.stacks.architectures import ARCHITECTURES
from tests.stacks.promises import (
    assert_born_in,
    assert_promotes_only_in,
    assert_right,
    assert_upcast,
    assert_wrong_in,
)
from tests.stacks.states import assert_same_bits, bits, left_as_it_was, torch_state

# The Trainer imports peft.
pytestmark = pytest.mark.filterwarnings("ignore:Support for Transformers < 5:FutureWarning")


@pytest.fixture
def train_around(tmp_path, fresh_accelerate):
    """Runs a Trainer, which calls `pause(trainer, batch)` before its second step."""

    def train(pause):
        model, batch = ARCHITECTURES["gpt2"].build()
        rows = [{key: column[i % 2] for key, column in batch.items()} for i in range(12)]
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            learning_rate=0.01,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        pauses = []

        def read_state():
            return torch_state(model, trainer.optimizer, trainer.lr_scheduler)

        class Pause(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **kwargs):
                if state.global_step == 1:
                    with left_as_it_was(read_state):
                        pauses.append(pause(trainer, batch))

        trainer.add_callback(Pause())
        trainer.train()
        assert len(pauses) == 1
        return bits([read_state(), [entry.get("loss") for entry in trainer.state.log_history]])

    return train


def test_a_healthy_trainer_is_ok_and_leaves_the_run_unchanged(train_around):
    def pause(trainer, batch):
        step = (trainer.training_step, trainer.model, batch)
        assert_ok(find_nonfinite(*step))
        assert_promotes_only_in(find_promotions(*step), ["transformers"])
        assert_right(check(trainer.compute_loss, trainer.model, batch))

    assert_same_bits(train_around(lambda *args: None), train_around(pause))


@pytest.mark.parametrize("phase", bugs.NANS)
def test_a_nan_in_a_step_of_a_trainer_is_traced_and_leaves_no_mark(train_around, phase):
    def pause(trainer, batch):
        with bugs.plant(bugs.NANS[phase], trainer.model.transformer.h[0].mlp):
            report = find_nonfinite(trainer.training_step, trainer.model, batch)
        assert_born_in(report, bugs.NANS[phase], phase)

    assert_same_bits(train_around(lambda *args: None), train_around(pause))


def test_a_wrong_rule_and_an_upcast_in_a_trainer_are_named(train_around):
    def pause(trainer, batch):
        positions = trainer.model.transformer.wpe
        with bugs.plant(bugs.wrong_gradient, positions):
            assert_wrong_in(check(trainer.compute_loss, trainer.model, batch), "wpe")
        with bugs.plant(bugs.upcast, positions):
            assert_upcast(find_promotions(trainer.training_step, trainer.model, batch))

    assert_same_bits(train_around(lambda *args: None), train_around(pause))
