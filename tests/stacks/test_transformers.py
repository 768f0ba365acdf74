"""Models of transformers, their generation, their caches and their Trainer."""

from functools import partial

import pytest
import torch
import transformers

from edgewise import find_nonfinite, find_perturbation, find_promotions
from tests.cases.casebook import marked_lines
from tests.stacks import faults
from tests.stacks.architectures import ARCHITECTURES, cache_keyword, first_projection
from tests.stacks.promises import (
    assert_born_in,
    assert_ok,
    assert_promotes_only_in,
    assert_right,
    assert_widened,
    assert_wrong_in,
    check,
    place,
    report_on,
)
from tests.stacks.states import assert_same_bits, bits, has_nan, left_as_it_was, torch_state

# The Trainer imports peft.
pytestmark = pytest.mark.filterwarnings("ignore:Support for Transformers < 5:FutureWarning")
each_phase = pytest.mark.parametrize("phase", faults.NANS)


def each_architecture(test):
    return pytest.mark.sweep("name", keep=4)(pytest.mark.parametrize("name", ARCHITECTURES)(test))


def planted(name, fault):
    model, batch = ARCHITECTURES[name].build()
    site = first_projection(model, batch)
    faults.plant(fault, model.get_submodule(site))
    return model, batch, site


def untouched(model):
    return left_as_it_was(partial(torch_state, model))


def loss_of(output):
    return output.loss


@each_architecture
def test_a_sound_model_is_finite(name):
    model, batch = ARCHITECTURES[name].build()
    model(**batch).loss.backward()
    assert not has_nan(torch_state(model))
    with untouched(model):
        assert_ok(find_nonfinite(model, kwargs=batch))
        assert_ok(find_nonfinite(model, kwargs=batch, grad=loss_of))


@each_architecture
def test_a_sound_model_has_the_right_gradient(name):
    model, batch = ARCHITECTURES[name].build()
    with untouched(model):
        assert_right(check(model, kwargs=batch))


@pytest.mark.sweep("name", keep=3)
@pytest.mark.parametrize("name", ["t5", "vit", "swin", "convnext", "clip", "hubert"])
def test_faint_and_noisy_gradients_are_right_under_autocast(name):
    model, batch = ARCHITECTURES[name].build()

    def loss(model):
        with torch.autocast(model.device.type, torch.bfloat16):
            return model(**batch).loss

    assert_right(check(loss, model))


@each_architecture
def test_a_nan_in_the_forward_pass_is_traced_to_its_line_and_module(name):
    model, batch, site = planted(name, faults.nan_in_forward)
    with untouched(model):
        report = find_nonfinite(model, kwargs=batch)
    assert model(**batch).loss.isnan()
    assert_born_in(report, faults.nan_in_forward)
    assert report.origin.module == site


@each_architecture
def test_a_nan_in_the_backward_pass_is_traced_to_its_line_and_module(name):
    model, batch, site = planted(name, faults.nan_in_backward)
    loss = model(**batch).loss
    assert loss.isfinite()
    assert has_nan(torch.autograd.grad(loss, model.get_submodule(site).weight))
    with untouched(model):
        report = find_nonfinite(model, kwargs=batch, grad=loss_of)
    assert_born_in(report, faults.nan_in_backward, "backward")
    assert report.origin.module == site


@each_architecture
def test_a_widening_is_named_with_its_module(name):
    model, batch = ARCHITECTURES[name].build()
    site = first_projection(model, batch)
    with untouched(model):
        assert_promotes_only_in(find_promotions(model, kwargs=batch), ["transformers"])
        with faults.plant(faults.widening, model.get_submodule(site)):
            assert assert_widened(find_promotions(model, kwargs=batch)).module == site


@pytest.mark.sweep("name")
@pytest.mark.parametrize("name", ["gpt2", "mixtral", "mamba", "bert", "t5", "resnet", "whisper"])
def test_a_wrong_rule_is_named_with_the_weights_before_it(name):
    model, batch, site = planted(name, faults.wrong_gradient)
    # With all else frozen, the layer itself is all that comes before the rule.
    model.requires_grad_(False).get_submodule(site).requires_grad_(True)
    list(model.parameters())[-1].requires_grad_(True)
    with untouched(model):
        assert_wrong_in(check(model, kwargs=batch), site)


@pytest.mark.sweep("name")
@pytest.mark.parametrize("name", ["gpt2", "mixtral", "mamba", "bert", "t5", "resnet", "whisper"])
def test_a_wrong_rule_in_a_whole_model_is_named_within_a_hundred_runs(name, capsys):
    model, batch, _ = planted(name, faults.wrong_gradient)
    # A check would put a list or a counter back.
    model.register_forward_pre_hook(lambda *_: print(end="."))
    with untouched(model):
        report = check(model, kwargs=batch)
    assert [rule.filename for rule in report.wrong_rules] == [faults.__file__], str(report)
    runs = len(capsys.readouterr().out)
    assert 0 < runs <= 100


def printing(x):
    print(x)  # <- here
    return x


@pytest.mark.sweep("name")
# torch.compile warns of its own code as it traces the mask of transformers 4.
@pytest.mark.filterwarnings("ignore:.*should not be instantiated:DeprecationWarning")
@pytest.mark.parametrize("name", ["gpt2", "vit"])
def test_a_print_in_a_compiled_model_is_found_and_cleared(name):
    model, batch, _ = planted(name, printing)
    torch.compiler.reset()
    with untouched(model):
        report = find_perturbation(torch.compile(model, backend="eager"), kwargs=batch)
    assert_ok(report)
    assert report.changed is False
    assert [place(statement) for statement in report.statements] == marked_lines(printing)


def prompt(batch, **options):
    # Padding on the right would be continued as if it were text.
    inputs = {key: batch[key][:1] for key in ("input_ids", "attention_mask")}
    return inputs | {"min_new_tokens": 3, "max_new_tokens": 3} | options


@pytest.mark.sweep("do_sample")
@pytest.mark.parametrize("name", ["gpt2", "llama", "mamba", "t5"])
@pytest.mark.parametrize("do_sample", [False, True], ids=["greedy", "sampling"])
def test_sound_generation_is_ok_and_goes_on_as_its_twin(name, do_sample):
    twin, batch = ARCHITECTURES[name].build()
    expected = twin.eval().generate(**prompt(batch, do_sample=do_sample))

    model, batch = ARCHITECTURES[name].build()
    options = prompt(batch, do_sample=do_sample)
    with untouched(model.eval()):
        assert_ok(find_nonfinite(model.generate, kwargs=options))
        assert_promotes_only_in(find_promotions(model.generate, kwargs=options), ["transformers"])
    assert model.generate(**options).tolist() == expected.tolist()


def with_nan_logits(name):
    # Not in the queries, for which the CPU's fused attention returns zeros.
    model, batch = ARCHITECTURES[name].build()
    *_, last_norm = (m for m in model.modules() if type(m).__name__.endswith("Norm"))
    faults.plant(faults.nan_in_forward, last_norm)
    return model, batch


def test_a_nan_in_the_logits_of_greedy_generation_is_traced_to_its_line():
    model, batch = with_nan_logits("llama")
    options = prompt(batch, do_sample=False, return_dict_in_generate=True, output_logits=True)
    assert has_nan(model.eval().generate(**options).logits)
    with untouched(model):
        assert_born_in(find_nonfinite(model.generate, kwargs=options), faults.nan_in_forward)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_nan_that_makes_sampling_raise_is_traced_to_its_line(name):
    model, batch = with_nan_logits(name)
    options = prompt(batch, do_sample=True)
    with pytest.raises(RuntimeError, match="probability tensor"):
        model.eval().generate(**options)
    with untouched(model), pytest.raises(RuntimeError, match="probability tensor") as caught:
        find_nonfinite(model.generate, kwargs=options)
    assert_born_in(report_on(caught.value), faults.nan_in_forward)


def test_a_widening_in_generation_is_counted_for_each_token():
    model, batch, _ = planted("llama", faults.widening)
    with untouched(model.eval()):
        report = find_promotions(model.generate, kwargs=prompt(batch, do_sample=False))
    assert assert_widened(report).count == 3


def decode(model, cache, ids):
    return model(ids, **{cache_keyword(model): cache}).logits


def decode_around(pause):
    model, batch = ARCHITECTURES["llama"].build()
    cache, ids = transformers.StaticCache(config=model.config, max_cache_len=8), batch["input_ids"]

    def state():
        layers = [(c.keys, c.values, c.keys.requires_grad) for c in cache.layers]
        return torch_state(model), layers, cache.get_seq_length()

    with torch.no_grad():
        decode(model.eval(), cache, ids[:, :3])
    assert cache.get_seq_length() == 3
    with left_as_it_was(state):
        pause(model, cache, ids[:, 3:4])
    with torch.no_grad():
        return bits([decode(model, cache, ids[:, 3:4]), state()])


def test_a_static_cache_is_ok_and_decodes_on_as_its_twin():
    def pause(*args):
        assert_ok(find_nonfinite(decode, *args))
        assert_promotes_only_in(find_promotions(decode, *args), ["transformers"])
        assert_right(check(decode, *args))

    assert_same_bits(decode_around(lambda *args: None), decode_around(pause))


def test_a_nan_that_is_written_to_a_static_cache_is_traced_and_taken_out():
    def pause(model, *args):
        with faults.plant(faults.nan_in_forward, model.model.layers[0].self_attn.k_proj):
            assert_born_in(find_nonfinite(decode, model, *args), faults.nan_in_forward)

    assert_same_bits(decode_around(lambda *args: None), decode_around(pause))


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


def test_a_sound_trainer_is_ok_and_trains_on_as_its_twin(train_around):
    def pause(trainer, batch):
        step = (trainer.training_step, trainer.model, batch)
        assert_ok(find_nonfinite(*step))
        assert_promotes_only_in(find_promotions(*step), ["transformers"])
        assert_right(check(trainer.compute_loss, trainer.model, batch))

    assert_same_bits(train_around(lambda *args: None), train_around(pause))


@each_phase
def test_a_nan_in_a_step_of_a_trainer_is_traced_and_leaves_no_mark(train_around, phase):
    def pause(trainer, batch):
        with faults.plant(faults.NANS[phase], trainer.model.transformer.h[0].mlp):
            report = find_nonfinite(trainer.training_step, trainer.model, batch)
        assert_born_in(report, faults.NANS[phase], phase)

    assert_same_bits(train_around(lambda *args: None), train_around(pause))


def test_a_wrong_rule_and_a_widening_in_a_trainer_are_named(train_around):
    def pause(trainer, batch):
        positions = trainer.model.transformer.wpe
        with faults.plant(faults.wrong_gradient, positions):
            assert_wrong_in(check(trainer.compute_loss, trainer.model, batch), "wpe")
        with faults.plant(faults.widening, positions):
            assert_widened(find_promotions(trainer.training_step, trainer.model, batch))

    assert_same_bits(train_around(lambda *args: None), train_around(pause))
