"""What is the same, what is not, and what cannot be told."""

import copy
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgewise import find_divergence
from tests.cases.casebook import marked_lines
from tests.checks.divergence.answers import assert_diverges_in, assert_same, lines_named, normal
from tests.core.diagnostics import lines_of


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_tolerance_that_is_given_passes_and_is_not_loose(dtype):
    def fused(x):
        return F.layer_norm(x, (64,))

    def plain(x):
        return (x - x.mean(-1, True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()

    x = normal(32, 64).to(dtype)
    report = find_divergence(fused, plain, x)
    assert_same(report)
    rtol, atol = report.gap.rtol, report.gap.atol
    torch.testing.assert_close(plain(x), fused(x), rtol=rtol, atol=atol)
    assert not torch.allclose(plain(x).double(), fused(x).double(), rtol / 10, atol / 10)


def test_a_weight_that_was_folded_and_rounded_is_the_same():
    x, w, gain = normal(9, 16).bfloat16(), normal(16, 16, seed=1), normal(16, seed=2)
    args, folded = (x, w.bfloat16(), gain.bfloat16()), (x, (w * gain).bfloat16())
    pair = lambda x, w, gain: (x @ w * gain).tanh(), lambda x, w: (x @ w).tanh()
    assert_same(find_divergence(*pair, *args, candidate_args=folded))
    assert find_divergence(*pair, *args, candidate_args=(x, 1.5 * folded[1])).verdict == "different"


def test_a_constant_that_jax_rounds_to_bfloat16_hides_no_bug():
    x = normal(5, 7).bfloat16()
    own = [jnp.asarray(x.float(), jnp.bfloat16)]
    tanh = nn.GELU("tanh")
    assert_same(find_divergence(tanh, jax.nn.gelu, x, candidate_args=own))
    assert find_divergence(nn.GELU(), jax.nn.gelu, x, candidate_args=own).verdict == "different"


def test_a_gradient_that_should_be_zero_is_no_difference():
    x, shift = normal(4, 9).requires_grad_(), normal(4, 1, seed=1).requires_grad_()

    def by_hand(x, shift):
        raised = (x + shift).exp()
        return (raised / raised.sum(-1, True)).square()

    pair = lambda x, shift: (x + shift).softmax(-1) ** 2, by_hand
    assert_same(find_divergence(*pair, x, shift, grad=True))


def test_a_nan_on_one_side_is_a_difference():
    def candidate(x):
        return x.log().exp()  # <- here

    assert_diverges_in(find_divergence(lambda x: x * 1, candidate, normal(20)), candidate)


def test_integers_and_complex_numbers_are_compared():
    x = normal(8, 16)
    assert_same(find_divergence(lambda x: x.argmax(1), lambda x: (-x).argmin(1), x))
    assert (
        find_divergence(lambda x: x.argmax(1), lambda x: x.abs().argmax(1), x).verdict
        == "different"
    )
    assert_same(find_divergence(torch.fft.rfft, lambda x: torch.fft.fft(x)[:, :9], x))
    assert (
        find_divergence(torch.fft.fft, lambda x: torch.fft.fft(x).conj(), x).verdict == "different"
    )


def test_a_loss_that_is_read_into_python_is_followed():
    def candidate(x):
        total = x.tanh().sum().item()  # <- here
        return total * 2

    assert_diverges_in(
        find_divergence(lambda x: (x.sin().sum() * 2).item(), candidate, normal(9)), candidate
    )


def test_chaos_is_undecided_and_not_the_same():
    def orbit(step):
        return lambda x: list(itertools.accumulate(range(80), lambda x, _: step(x), initial=x))[-1]

    pair = orbit(lambda x: 3.9 * x * (1 - x)), orbit(lambda x: 3.9 * (x - x * x))
    assert find_divergence(*pair, normal(9).sigmoid()).verdict in ("undecided", "precision")


def test_a_table_that_loses_too_much_in_bfloat16_is_named():
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(8, 8)
            self.register_buffer("rates", 100 ** -(torch.arange(8) / 8))

        def forward(self, positions):
            angles = positions[:, None] * self.rates.float()  # <- here
            return self.mix(angles.cos().to(self.rates.dtype))

    model = Rotary()
    downcast = copy.deepcopy(model).bfloat16()
    assert_same(find_divergence(model, downcast, torch.arange(6)))
    report = find_divergence(model, downcast, torch.arange(3000, 3006))
    assert (report.verdict, lines_of(*report.suspects)) == (
        "precision",
        marked_lines(Rotary.forward),
    )
    assert "keeps `rates` in bfloat16" in report.patterns[0]


def test_a_kernel_with_no_float64_is_compared_at_its_own_precision():
    @torch.library.custom_op("divergence_tests::softplus", mutates_args=())
    def kernel(x: torch.Tensor, beta: float) -> torch.Tensor:
        return F.softplus(x, beta)

    x = normal(6, 8).bfloat16()
    report = find_divergence(F.softplus, lambda x: kernel(x, 1.0), x)
    assert_same(report)
    assert "cannot run in float64" in report.notes[0]
    assert find_divergence(F.softplus, lambda x: kernel(x, 2.0), x).suspects[0].op == "softplus"


def test_programs_that_agree_only_by_their_rounding_are_undecided():
    def by_overflow(x):
        return x.isfinite() * x + (x.half() * 1e6).isfinite()

    report = find_divergence(lambda x: x * 1, by_overflow, normal(9).abs() + 1)
    assert report.verdict == "undecided"
    assert "diverge only in float64" in report.unchecked[0].reason


# Random numbers


def test_random_numbers_that_one_side_uses_are_named():
    def candidate(x):
        return F.dropout(x.sin(), 0.5)  # <- here

    report = find_divergence(torch.sin, candidate, normal(30))
    assert report.verdict == "undecided"
    assert lines_of(*report.suspects) == marked_lines(candidate)
    assert "uses random numbers" in report.unchecked[0].reason


def test_random_numbers_in_two_frameworks_are_named_on_both_sides():
    def port(x):
        return x + jax.random.uniform(jax.random.key(0), x.shape)

    x = normal(5, 7)
    report = find_divergence(
        lambda x: x + torch.rand_like(x), port, x, candidate_args=[jnp.asarray(x)]
    )
    assert {suspect.side for suspect in report.suspects} == {"reference", "candidate"}
    assert report.verdict == "undecided"


def test_random_numbers_that_both_use_hide_nothing():
    def candidate(x):
        kept = F.dropout(x, 0.3)
        return kept.tanh()  # <- here

    x = normal(30)
    assert_same(find_divergence(lambda x: F.dropout(x, 0.3).tanh(), candidate, x))
    assert_diverges_in(find_divergence(lambda x: F.dropout(x, 0.3).sin(), candidate, x), candidate)


def test_a_side_that_cannot_be_repeated_is_undecided():
    def candidate(x):
        return x + torch.tensor(np.random.default_rng().normal(size=9))

    report = find_divergence(torch.sin, candidate, normal(9))
    assert report.verdict == "undecided"
    assert "of the candidate: it differs from run to run" in str(report.unchecked[0])


# Whole steps


def training(frozen=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    optimizer = torch.optim.AdamW(list(model.parameters())[frozen:], **options)
    log = {"seconds": 0.0}

    def step(x):
        model.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        log["seconds"] = time.perf_counter() % 1e-4
        return loss

    return step


def test_steps_are_compared_by_what_they_change():
    x = normal(8, 4)
    assert_same(find_divergence(training(), training(foreach=True), x))
    report = find_divergence(training(), training(weight_decay=0.1), x)
    assert report.verdict == "different"
    assert report.suspects[0].source == "optimizer.step()"


def test_a_weight_that_one_side_does_not_update_is_a_difference():
    report = find_divergence(training(), training(frozen=True), normal(8, 4))
    assert (report.verdict, report.gap.output) == ("different", "model.0.weight"), str(report)


def test_a_gradient_that_one_side_does_not_get_is_a_difference():
    x, w = normal(9).requires_grad_(), normal(9, seed=1).requires_grad_()
    report = find_divergence(lambda x, w: x * w, lambda x, w: x * w.detach(), x, w, grad=True)
    assert (report.verdict, report.gap.output) == ("different", "the gradient of argument 1")


def test_an_argument_that_one_side_overwrites_is_a_difference():
    report = find_divergence(torch.sin, torch.sin_, normal(9))
    assert (report.verdict, report.gap.output) == ("different", "argument 0")


def test_a_transposed_gradient_is_not_taken_for_another_layout():
    class Transposed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, w: w * 1)
        backward = staticmethod(lambda ctx, grad: grad.T)

    x, w = normal(5, 5), normal(5, 5, seed=1).requires_grad_()
    report = find_divergence(
        lambda w: (x @ w).sin(), lambda w: (x @ Transposed.apply(w)).sin(), w, grad=True
    )
    assert report.verdict == "different"


def test_the_gradients_of_fused_and_of_separate_weights_are_compared():
    x, parts = normal(5, 4), [normal(3, 4, seed=i).requires_grad_() for i in (1, 2)]
    fused = [torch.cat(parts).detach().requires_grad_()]

    def separate(parts):
        return (x @ parts[0].T) * (x @ parts[1].T)

    def joined(w, cut=lambda b: b):
        a, b = (x @ w.T).chunk(2, 1)
        return a * cut(b)

    assert_same(find_divergence(separate, joined, parts, candidate_args=fused, grad=True))
    report = find_divergence(
        separate, joined, parts, candidate_args=[*fused, torch.detach], grad=True
    )
    assert report.verdict == "different"


# The compiler


def swaps_sin_for_cos(graph, example_inputs):
    for node in graph.graph.nodes:
        if node.target == "sin" and node.args[0].target == "exp":
            node.target = "cos"
    graph.recompile()
    return graph.forward


def test_the_span_is_the_lines_that_the_users_backend_needs_to_go_wrong():
    def program(x):
        x = x.tanh() + 1
        torch._dynamo.graph_break()
        x = x.sin() * 2
        x = x.exp()  # <- here
        x = x.sin()  # <- here
        return x + 1

    compiled, x = torch.compile(program, backend=swaps_sin_for_cos), normal(9)
    before = compiled(x)
    report = find_divergence(program, compiled, x)
    assert report.verdict == "compiler", str(report)
    assert lines_of(*report.suspects) == marked_lines(program)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(x).equal(before)
    assert_same(find_divergence(program, torch.compile(program, backend="eager"), x))


def test_a_bug_in_compiled_code_is_not_blamed_on_the_compiler():
    def candidate(x):
        return x.exp().tanh()  # <- here

    compiled = torch.compile(candidate, backend="eager")
    assert_diverges_in(find_divergence(lambda x: x.exp().sin(), compiled, normal(9)), candidate)


def test_the_span_reaches_into_a_loop():
    def program(x):
        def body(total, row):
            shifted = row * 3
            large = shifted + 1e8  # <- here
            return total + (large - 1e8), None  # <- here

        return jnp.sin(jax.lax.scan(body, x[0], x)[0])

    def eager(x):
        with jax.disable_jit():
            return program(x)

    x = jnp.asarray(normal(5, 7))
    if np.allclose(eager(x), jax.jit(program)(x)):
        pytest.skip("this compiler does not fold the two constants")
    report = find_divergence(eager, jax.jit(program), x)
    assert report.verdict == "compiler", str(report)
    assert lines_of(*report.suspects) == marked_lines(program)
    assert not lines_named(report, "reference")
