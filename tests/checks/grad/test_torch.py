"""What is particular to PyTorch: modules, captured tensors, custom ops and compilation."""

import copy
import queue
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from edgewise.recipes.torch import linear
from tests import standin
from tests.cases.casebook import marked_lines
from tests.checks.grad.small_functions import randn
from tests.core.diagnostics import needs_inductor
from tests.frameworks import Torch, both_modes, check

doubled = Torch().with_slope(lambda x: x.clone(), lambda x: 2.0)


def transformer(activation="gelu"):
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation=activation, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


MODELS = {
    "transformer": (transformer, (2, 5, 16)),
    "relu transformer": (lambda: transformer("relu"), (2, 5, 16)),
    "convolution": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout2d(0.3)
        ),
        (3, 2, 8, 8),
    ),
    "lstm": (lambda: nn.LSTM(3, 5, 2, dropout=0.2), (4, 2, 3)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)), (2, 3)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_in_training_mode_passes_and_is_left_as_it_was(name, dtype):
    build, shape = MODELS[name]
    model = build().to(dtype)
    before = copy.deepcopy(model.state_dict())
    # A GPU's fused kernels sample dropout inside, where the float64 run cannot repeat it.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        report = check(model, torch.randn(shape, dtype=dtype))
    assert (report.ok, report.measured_in) == (True, "float64"), str(report)
    assert [array.path for array in report.checked] == [n for n, _ in model.named_parameters()]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.sweep("mode")
@both_modes
@pytest.mark.parametrize("given", ["as fn", "as a method", "captured", "as an argument", "by name"])
def test_a_buggy_parameter_is_named_however_the_model_is_given(given, mode):
    class Buggy(nn.Linear):
        def forward(self, x):
            return functional.linear(x, doubled(self.weight), self.bias)

    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), Buggy(3, 2))
    x = torch.randn(4, 3)
    fn, args, kwargs, place = {
        "as fn": (model, [x], {}, (None, "2.weight")),
        "as a method": (model.forward, [x], {}, (None, "2.weight")),
        "captured": (lambda x: model(x), [x], {}, (None, "model.2.weight")),
        "as an argument": (lambda x, m: m(x), [x, model], {}, (1, "2.weight")),
        "by name": (lambda x, net: net(x), [x], {"net": model}, (None, "net.2.weight")),
    }[given]
    report = check(fn, *args, kwargs=kwargs, mode=mode)
    assert [(m.argnum, m.path) for m in report.mismatches] == [place]


def test_a_parameter_may_be_both_captured_and_named_by_argnums():
    model, x = nn.Linear(3, 2), randn(4, 3)
    report = check(lambda x, weight: model(x), x, model.weight, argnums=1)
    assert (report.verdict, [array.argnum for array in report.checked]) == ("ok", [1])


def test_tensors_in_a_dataclass_and_a_result_in_one():
    @dataclass
    class Pair:
        first: torch.Tensor
        second: torch.Tensor

    report = check(lambda p: Pair(p.first, doubled(p.second)), Pair(randn(2), randn(2)))
    assert [(m.path, m.output.split(" of ")[1]) for m in report.mismatches] == [
        ("second", "result second")
    ]


@pytest.mark.parametrize("factor", [1, 2])
def test_a_custom_op(factor):
    @torch.library.custom_op(f"edgewise_tests::sine_{factor}", mutates_args=())
    def sine(x: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(np.sin(x.numpy(force=True)), device=x.device)

    sine.register_autograd(
        lambda ctx, grad: factor * grad * ctx.saved_tensors[0].cos(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    report = check(sine, randn(100))
    assert (report.verdict, report.measured_in) == (["ok", "wrong"][factor - 1], "float64")
    assert [rule.filename for rule in report.rules] == [__file__] * (factor - 1)


def test_a_half_precision_function_whose_kernel_goes_up_to_float32():
    def kernel(x):
        assert x.dtype != torch.float64
        return x.sin()

    x = randn(50, dtype=torch.bfloat16)
    report = check(Torch().with_slope(kernel, torch.cos), x)
    assert (report.verdict, report.measured_in) == ("ok", "float32")
    assert "AssertionError" in str(report)


def test_the_layout_of_an_input_is_kept():
    as_stored = Torch().with_backward(
        torch.sin, lambda g, x: g * x.as_strided(x.shape, (x.shape[1], 1)).cos()
    )
    assert check(as_stored, randn(3, 4)).verdict == "ok"
    assert check(as_stored, torch.randn(4, 3).T.requires_grad_()).verdict == "wrong"
    assert check(torch.sin, torch.randn(3).expand(2, 3).requires_grad_()).verdict == "ok"


def test_autocast():
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))

    def fn(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return model(x).float().logsumexp(-1)

    assert check(fn, torch.randn(16, 8)).verdict == "ok"


def test_a_compiled_function_stays_compiled():
    graphs = queue.SimpleQueue()
    fn = torch.compile(lambda x: x.sin() * x, backend=lambda graph, _: graphs.put(1) or graph)
    assert check(fn, randn(4)).verdict == "ok"
    fn(randn(4))
    assert graphs.qsize() == 1


def test_it_works_under_no_grad_and_with_a_gradient_inside_fn():
    def penalty(x):
        return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0].square()

    x = randn(3)
    with torch.no_grad():
        assert check(penalty, x).verdict == "ok"
        assert not torch.is_grad_enabled()


def test_results_without_a_graph():
    report = check(lambda x: {"loss": x.sum(), "metric": x.detach().mean()}, randn(3))
    assert report.verdict == "ok"
    assert "['metric'] does not require a gradient" in str(report)
    left = check(lambda x: torch.tensor(x.tolist(), dtype=x.dtype), randn(3))
    assert left.mismatches[0].pattern == "zeros"


@pytest.mark.skipif(standin.is_active(), reason="the stand-in has no sparse tensors")
def test_sparse_gradients_are_checked_and_sparse_inputs_are_listed():
    assert check(nn.Embedding(5, 2, sparse=True), torch.tensor([1, 1, 3])).verdict == "ok"
    report = check(torch.sparse.mm, torch.eye(2).to_sparse().requires_grad_(), randn(2, 2))
    assert (report.verdict, report.unchecked[0].what) == ("undecided", "argument 0")


def test_forward_mode_twice_through_a_custom_jvp_is_caught():
    x, weight = randn(2, 3), randn(4, 3)
    assert check(linear, x, weight, order=2).verdict == "ok"
    assert check(functional.linear, x, weight, order=2, mode="forward").verdict == "ok"
    report = check(linear, x, weight, order=2, mode="forward")
    assert report.verdict == "wrong"
    assert "custom `jvp`" in str(report)


def test_forward_mode_twice_reaches_every_tensor_that_can_be_replaced():
    model, gain = nn.Linear(2, 2), randn(2)
    report = check(lambda x: (gain * model(x)).sin(), randn(2), order=2, mode="forward")
    assert (report.verdict, len(report.checked)) == ("ok", 4)
    scale = gain.mul
    report = check(lambda x: scale(x).sin(), randn(2), order=2, mode="forward")
    assert (report.verdict, [item.what for item in report.unchecked]) == ("undecided", ["scale"])


@both_modes
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_weights_of_a_scripted_module_are_checked(mode):
    model = torch.jit.trace(nn.Sequential(nn.Linear(2, 3), nn.Tanh()), torch.ones(2))
    report = check(model, torch.randn(2), mode=mode)
    assert (report.verdict, len(report.checked)) == ("ok", 2), str(report)


def test_a_backward_that_views_its_cotangent_says_why_it_raised():
    flat = Torch().with_backward(torch.clone, lambda g, x: g.view(-1).view(x.shape))
    with pytest.raises(RuntimeError, match="not contiguous"):
        check(flat, randn(2, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@both_modes
def test_the_padding_row_of_an_embedding_is_no_bug_and_hides_none(dtype, mode):
    torch.manual_seed(0)
    table, ids = nn.Embedding(4, 3, padding_idx=1, dtype=dtype), torch.tensor([1, 2, 1])

    def tied(table, change=lambda weight: weight):
        return table(ids).exp() @ change(table.weight).T

    def cut_padding_row(weight):
        return torch.cat([weight[:1], weight[1:2].detach(), weight[2:]])

    report = check(tied, table, mode=mode)
    assert report.verdict == "ok", str(report)
    assert any("padding_idx" in note for note in report.notes) == (mode == "reverse")
    assert check(tied, table, cut_padding_row, mode=mode).mismatches[0].index[0] == 1


@pytest.mark.parametrize("has_own_weights", [False, True])
def test_a_second_backward_pass_is_unchecked_if_it_reaches_other_weights(has_own_weights):
    critic, x = nn.Linear(2, 1), torch.ones(3, 2)
    second = nn.Linear(2, 1) if has_own_weights else critic

    def step():
        critic(x).square().mean().backward()
        second(2 * x).mean().backward()

    report = check(step)
    assert report.verdict == ("undecided" if has_own_weights else "ok"), str(report)
    assert ("later backward" in str(report)) == has_own_weights


def test_a_target_under_no_grad_is_named_as_the_cut():
    model, x = nn.Linear(2, 1), torch.tensor([[1.0, 2.0]])

    def loss(model):
        with torch.no_grad():  # <- here
            target = 1 + model(3 * x)
        return (model(x) - target).square().sum()

    mismatch = check(loss, model).mismatches[0]
    assert mismatch.pattern == "stop gradient"
    assert [(cut.filename, cut.lineno) for cut in mismatch.cuts] == marked_lines(loss)


@needs_inductor
def test_the_dropout_mask_of_inductor_is_not_compared_with_the_eager_one():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.1), nn.Linear(16, 32))
    # The loss then hardly shows which units were dropped.
    nn.init.normal_(model[2].weight, std=0.002)
    compiled, x, y = torch.compile(model), torch.randn(32, 16), torch.randint(32, (32,))
    report = check(lambda: nn.functional.cross_entropy(compiled(x), y))
    assert report.verdict == "ok", str(report)
    assert any("uncompiled" in note for note in report.notes)
