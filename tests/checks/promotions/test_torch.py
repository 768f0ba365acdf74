"""What is particular to PyTorch: TorchScript, autocast, and tensors with no dimensions."""

import copy

import pytest
import torch
from torch import Tensor, nn

from edgewise import find_promotions
from tests.cases.casebook import marked_lines
from tests.checks.promotions.answers import found_in
from tests.core.diagnostics import lines_of


def increment(x):
    return x + 1


@pytest.mark.filterwarnings(
    "ignore:`torch.jit:DeprecationWarning", "ignore:`torch.jit:FutureWarning"
)
@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.jit.script(increment),
        lambda: torch.jit.trace(increment, torch.ones(2)),
        lambda: torch.jit.script(nn.Linear(2, 2)),
    ],
    ids=["function", "traced", "module"],
)
def test_torchscript_is_unchecked_only_if_it_runs(build):
    scripted, x = build(), torch.ones(2)
    expected = scripted(x)

    def fn(x, is_scripted):
        return scripted(x) if is_scripted else x * x

    assert find_promotions(fn, x, False).ok
    (unchecked,) = find_promotions(fn, x, True).unchecked
    assert "TorchScript" in unchecked.reason
    assert "return scripted(x)" in unchecked.what
    assert not find_promotions(scripted, x).ok
    assert scripted(x).equal(expected)


def test_both_halves_of_a_torch_function_and_the_module_path():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return (x * torch.ones(2)).to(x.dtype)  # <- here

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.ones(2, device=grad.device)  # <- here

    class Layer(nn.Module):
        def forward(self, x):
            return Scale.apply(x)

    model = nn.Sequential(nn.Identity(), nn.Sequential(Layer()))
    x = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    report = find_promotions(lambda model, x: model(x).sum().backward(), model, x)
    assert lines_of(*report.promotions) == marked_lines(Scale)
    assert (report.promotions[0].module, x.grad) == ("1.0", None)


def test_autocast_is_quiet_but_hides_no_float64():
    model = nn.TransformerEncoderLayer(8, 2, 16)

    def fn(x, weights):
        with torch.autocast(x.device.type, torch.bfloat16):
            return (model(x) + model.linear2(model.linear1(x))) * weights

    assert found_in(fn, torch.ones(3, 8), torch.ones(8)) == []
    assert found_in(fn, torch.ones(3, 8), torch.ones(8).double()) == [("float32", "float64")]


def test_a_result_of_autocast_that_is_upcast_again_gets_a_note():
    layer = nn.Linear(2, 2)

    def fn(x, table):
        with torch.autocast(x.device.type, torch.bfloat16):
            return layer(x).softmax(-1), layer(x) * torch.tensor(2.0), layer(x) + table(x)

    x = torch.ones(3, 2)
    report = find_promotions(fn, x, lambda x: x)
    (note,) = (note for note in report.notes if "upcasts" in note)
    assert (report.ok, fn(x, lambda x: x)[2].dtype) == (True, torch.float32)
    assert "`add` upcasts a bfloat16 result again" in note
    assert "shape (3, 2)" in note
    assert note.endswith("layer(x) + table(x)")
    # The note's advice, applied.
    assert fn(x, Tensor.bfloat16)[2].dtype == torch.bfloat16
    assert not any("upcasts" in note for note in find_promotions(fn, x, Tensor.bfloat16).notes)


@pytest.mark.parametrize(
    "code",
    [
        *("h + s", "s - h", "s / h", "h > s", "h.clamp(min=s)", "torch.where(h > 0, s, h)"),
        *("h.clone().add_(s)", "h.clone().fill_(s)", "h.clone().__setitem__(0, s)"),
        "torch._foreach_add([h], s)",
    ],
)
def test_a_tensor_with_no_dimensions_is_found_only_where_its_value_is_lost(code):
    fn, h = eval(f"lambda h, s: {code}", {"torch": torch}), torch.ones(2, dtype=torch.float16)
    for lost in (1e-8, 1e-7, -7e4)[: 2 if "foreach" in code else 3]:
        assert found_in(fn, h, torch.tensor(lost)) == [("float32", "float16")]
    for kept in (0.0, 0.1, 1e-4, 6e4, -torch.inf, torch.nan):
        assert found_in(fn, h, torch.tensor(kept)) == []


@pytest.mark.parametrize(
    ("vector", "number", "value", "becomes"),
    [
        (torch.float16, torch.float32, 1e5, "100000 becomes inf"),
        (torch.bfloat16, torch.float32, torch.finfo().min, "-3.40282e+38 becomes -inf"),
        (torch.float32, torch.float64, 1e-50, "1e-50 becomes 0"),
        (torch.uint8, torch.int64, 300, "300 becomes 44"),
    ],
)
def test_a_lost_value_is_shown(vector, number, value, becomes):
    x, shift = torch.zeros(2, dtype=vector), torch.tensor(value, dtype=number)
    (promotion,) = find_promotions(lambda x, shift: x + shift, x, shift).promotions
    assert becomes in promotion.advice
    assert promotion.cause.startswith("`x`, a")
    assert (x + shift)[0].item() == float(becomes.split()[-1])


@pytest.mark.parametrize(
    "code", ["h * s", "s * h", "h.clone().mul_(s)", "h / (1 / s)", "torch._foreach_mul([h], s)[0]"]
)
def test_a_product_is_found_only_if_its_kernel_downcasts_the_number(code):
    fn = eval(f"lambda h, s: {code}", {"torch": torch})
    h, s = torch.full((2,), 2.0**-10, dtype=torch.float16), torch.tensor(2.0**17)
    assert find_promotions(fn, h, s).ok == (fn(h, s) == 2**7).all()


def test_a_compiled_bfloat16_training_step_is_clean_and_is_undone():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()).bfloat16()
    optimizer, compiled = torch.optim.AdamW(model.parameters()), torch.compile(model)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def step(x):
        compiled(x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    assert find_promotions(step, torch.ones(3, 2).bfloat16()).ok
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state
    assert torch.get_rng_state().equal(state)
