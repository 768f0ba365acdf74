"""The diagnostics on `generate`, and on decoding with a static KV cache."""

import pytest
import torch
import transformers

from edgewise import find_nonfinite, find_promotions
from tests.core.diagnostics import assert_ok
from tests.frameworks import check
from tests.stacks import bugs
from tests.stacks.architectures import ARCHITECTURES, cache_keyword, planted
from tests.stacks.promises import (
    assert_born_in,
    assert_promotes_only_in,
    assert_right,
    assert_upcast,
    report_on,
)
from tests.stacks.states import (
    assert_same_bits,
    bits,
    has_nan,
    left_as_it_was,
    torch_state,
    untouched,
)


def prompt(batch, **options):
    # Padding on the right would be continued as if it were text.
    inputs = {key: batch[key][:1] for key in ("input_ids", "attention_mask")}
    return inputs | {"min_new_tokens": 3, "max_new_tokens": 3} | options


@pytest.mark.sweep("do_sample")
@pytest.mark.parametrize("name", ["gpt2", "llama", "mamba", "t5"])
@pytest.mark.parametrize("do_sample", [False, True], ids=["greedy", "sampling"])
def test_healthy_generation_is_ok_and_leaves_the_run_unchanged(name, do_sample):
    plain, batch = ARCHITECTURES[name].build()
    expected = plain.eval().generate(**prompt(batch, do_sample=do_sample))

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
    bugs.plant(bugs.nan_in_forward, last_norm)
    return model, batch


def test_a_nan_in_the_logits_of_greedy_generation_is_traced_to_its_line():
    model, batch = with_nan_logits("llama")
    options = prompt(batch, do_sample=False, return_dict_in_generate=True, output_logits=True)
    assert has_nan(model.eval().generate(**options).logits)
    with untouched(model):
        assert_born_in(find_nonfinite(model.generate, kwargs=options), bugs.nan_in_forward)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_nan_that_makes_sampling_raise_is_traced_to_its_line(name):
    model, batch = with_nan_logits(name)
    options = prompt(batch, do_sample=True)
    with pytest.raises(RuntimeError, match="probability tensor"):
        model.eval().generate(**options)
    with untouched(model), pytest.raises(RuntimeError, match="probability tensor") as caught:
        find_nonfinite(model.generate, kwargs=options)
    assert_born_in(report_on(caught.value), bugs.nan_in_forward)


def test_an_upcast_in_generation_is_counted_for_each_token():
    model, batch, _ = planted("llama", bugs.upcast)
    with untouched(model.eval()):
        report = find_promotions(model.generate, kwargs=prompt(batch, do_sample=False))
    assert assert_upcast(report).count == 3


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


def test_a_static_cache_is_ok_and_leaves_the_run_unchanged():
    def pause(*args):
        assert_ok(find_nonfinite(decode, *args))
        assert_promotes_only_in(find_promotions(decode, *args), ["transformers"])
        assert_right(check(decode, *args))

    assert_same_bits(decode_around(lambda *args: None), decode_around(pause))


def test_a_nan_that_is_written_to_a_static_cache_is_traced_and_taken_out():
    def pause(model, *args):
        with bugs.plant(bugs.nan_in_forward, model.model.layers[0].self_attn.k_proj):
            assert_born_in(find_nonfinite(decode, model, *args), bugs.nan_in_forward)

    assert_same_bits(decode_around(lambda *args: None), decode_around(pause))
