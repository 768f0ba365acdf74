"""Wrong rules of PyTorch: under checkpoints, compiled, in library ops, and with odd operands."""

import inspect
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tests.checks.grad.small_functions import network, paths, weights
from tests.frameworks import FRAMEWORKS, check

fw = FRAMEWORKS["torch"]


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, sharpness, gate):
        ctx.save_for_backward(values, (sharpness * gate).sigmoid())
        return values * ctx.to_save[1]

    @staticmethod
    def backward(ctx, grad):
        values, share = ctx.saved_tensors
        return grad * share, None, grad * values * share * (1 - share)


def gated(x):
    return Gate.apply(x, 2.0, x + 1)


def assert_named(report, rule, name, pattern):
    lines, first = inspect.getsourcelines(rule)
    line = first + next(i for i, text in enumerate(lines) if "def " in text)
    assert [(found.filename, found.lineno) for found in report.wrong_rules] == [(__file__, line)]
    assert [(own.path, own.pattern) for own in report.rule_mismatches] == [(name, pattern)]


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.function(ctx.x), ctx.x, grad)


class KeepsItsGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        with torch.enable_grad():
            ctx.x = x.detach().requires_grad_()
            ctx.y = function(ctx.x)
        return ctx.y.detach()

    @staticmethod
    def backward(ctx, grad):
        return None, *torch.autograd.grad(ctx.y, ctx.x, grad, retain_graph=True)


WRAPPERS = {
    "plain": lambda f: f,
    "checkpoint": lambda f: partial(checkpoint, f, use_reentrant=False),
    "reentrant": lambda f: partial(checkpoint, f, use_reentrant=True),
    "own checkpoint": lambda f: partial(OwnCheckpoint.apply, f),
    "own graph": lambda f: partial(KeepsItsGraph.apply, f),
    "compiled": partial(torch.compile, backend="aot_eager"),
}


@pytest.mark.filterwarnings("ignore:.*should not be instantiated:DeprecationWarning")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_rule_is_named_through_what_wraps_it(wrapper):
    def layer(x):
        return Scale.apply(x.sin())

    report = check(network(fw, dict.fromkeys([1, 5], WRAPPERS[wrapper](layer))), weights(fw))
    assert_named(report, Scale.backward, "x", "factor")
    assert paths(report.checked) == [6, 7]
    assert len(report.mismatches) <= 4


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


class WithSetup(torch.autograd.Function):
    @staticmethod
    def forward(x, factor=2.0):
        return factor * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad, None


class Inheriting(Scale):
    @staticmethod
    def forward(ctx, x):
        return Scale.forward(ctx, x)


def with_a_new_class(x):
    return type("New", (Scale,), {}).apply(x)


@pytest.mark.parametrize(
    ("layer", "rule", "pattern"),
    [
        (Scale.apply, Scale.backward, "factor"),
        (WithSetup.apply, WithSetup.backward, "sign"),
        (Inheriting.apply, Scale.backward, "factor"),
        (with_a_new_class, Scale.backward, "factor"),
    ],
    ids=["bound earlier", "setup_context", "calls its parent", "defined in the call"],
)
def test_the_rule_is_named_however_its_class_is_written(layer, rule, pattern):
    assert_named(check(network(fw, {5: layer}), weights(fw)), rule, "x", pattern)


def test_an_input_is_named_as_in_the_signature_of_forward():
    assert_named(check(network(fw, {5: gated}), weights(fw)), Gate.backward, "gate", "factor")


def test_the_rule_runs_by_itself_under_the_autocast_of_its_call():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, matrix):
            ctx.matrix = matrix
            return x @ matrix

        @staticmethod
        def backward(ctx, grad):
            return -grad @ ctx.matrix.T.to(grad.dtype), None

    matrix = torch.eye(6)
    loss = network(fw, {5: lambda x: Product.apply(x, matrix)})
    report = check(torch.autocast(matrix.device.type, torch.bfloat16)(loss), weights(fw))
    assert [own.path for own in report.rule_mismatches] == ["x"]


@pytest.mark.parametrize("of", [lambda x: x, lambda x: x.view(2, 2, 6)], ids=["tensor", "view"])
def test_a_rule_that_works_in_place(of):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.before = x.clone()
            ctx.mark_dirty(x)
            return x.square_()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.before

    report = check(network(fw, {5: lambda x: Square.apply(of(x)).view(4, 6)}), weights(fw))
    assert_named(report, Square.backward, "x", "factor")
    assert report.rules == report.wrong_rules


def times(factor, ctx, grad):
    return factor * grad


class Negating:
    def __call__(self, ctx, grad):
        return -grad


@pytest.mark.parametrize(
    ("backward", "rule", "pattern"),
    [(partial(times, 3), times, "factor"), (Negating(), Negating.__call__, "sign")],
    ids=["partial", "object"],
)
def test_a_backward_that_is_no_plain_function(backward, rule, pattern):
    members = {"forward": staticmethod(lambda ctx, x: x * 1), "backward": staticmethod(backward)}
    function = type("Identity", (torch.autograd.Function,), members)
    assert_named(check(network(fw, {5: function.apply}), weights(fw)), rule, "x", pattern)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_second_order_names_the_rule_that_a_backward_calls(sign):
    class SinBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, grad, angle):
            ctx.save_for_backward(grad, angle)
            return grad * angle.cos()

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, seed):
            grad, angle = ctx.saved_tensors
            return seed * angle.cos(), -sign * seed * grad * angle.sin()

    class Sin(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return SinBackward.apply(grad, *ctx.saved_tensors)

    square = fw.with_backward(lambda x: x * x, lambda g, x: 2 * g * x.detach())
    at = {5: Sin.apply} if sign < 0 else {5: Sin.apply, 6: square}
    report = check(network(fw, at), weights(fw), order=2)
    assert report.order == 2
    if sign < 0:
        assert_named(report, SinBackward.backward, "angle", "sign")
    else:
        # SinBackward has no derivative of its derivative, and needs none.
        assert [own.pattern for own in report.rule_mismatches] == ["stop gradient"]
        assert report.wrong_rules[0].filename != __file__


def test_a_correct_rule_is_not_replayed_with_the_cache_that_it_has_filled():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, cache):
            ctx.y = cache.setdefault("y", x.exp())
            return ctx.y.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.y, None

    at = {5: lambda x: Scale.apply(Exp.apply(x, {}) / 4)}
    assert_named(check(network(fw, at), weights(fw)), Scale.backward, "x", "factor")


def test_a_rule_that_overwrites_the_chunks_of_its_input():
    class Chunked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits):
            result = logits.sin()
            for chunk in logits.chunk(2):
                chunk.copy_(chunk.cos())
            ctx.derivatives = logits.detach()
            return result

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.derivatives

    report = check(network(fw, {5: Chunked.apply}), weights(fw))
    assert_named(report, Chunked.backward, "logits", "factor")


def test_a_fully_masked_row_is_not_blamed_on_a_rule_that_is_correct_where_it_is_used():
    # The constant that it leaves out has no effect, since the probabilities add up to one.
    entropy = fw.with_backward(lambda p: (p * p.log()).sum(1, True), lambda g, p: g * p.log())
    mask = torch.zeros(4, 6).index_fill(0, torch.tensor([0]), torch.finfo().min)
    at = {3: lambda x: x + entropy(x.softmax(1)), 4: lambda x: (x + mask).softmax(1)}
    report = check(network(fw, at), weights(fw, count=5))
    assert (report.verdict, report.wrong_rules) == ("undecided", ())
    assert all("fully masked" in item.reason for item in report.unchecked)


def test_a_result_that_the_model_does_not_use_needs_no_derivative():
    class WithTotal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1, x.mean()

        @staticmethod
        def backward(ctx, grad, ignored):
            return grad

    at = {5: lambda x: WithTotal.apply(x)[0], 6: Scale.apply}
    assert_named(check(network(fw, at), weights(fw)), Scale.backward, "x", "factor")
    at = {5: lambda x: torch.add(*WithTotal.apply(x))}
    assert check(network(fw, at), weights(fw)).wrong_rules[0].source.endswith("ignored):")


def test_a_hook_on_a_weight_is_not_blamed_on_the_rule_that_takes_it():
    class Configured(torch.autograd.Function):
        forward = staticmethod(lambda ctx, first, second, config: first + second)
        backward = staticmethod(lambda ctx, grad: (grad, grad, None))

    def correct(weight):
        return Configured.apply(weight, weight, SimpleNamespace()) / 2

    own = weights(fw)
    own[5].register_hook(lambda grad: 2 * grad)
    report = check(lambda own: network(fw, {})(list(map(correct, own))), own)
    assert (report.wrong_rules, paths(report.mismatches)) == ((), [5])
    assert not report.notes


def test_weights_that_are_passed_beside_their_module_stay_linked_to_it():
    class Adjoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, module, x, *parameters):
            ctx.module, ctx.x, ctx.parameters = module, x.detach().requires_grad_(), parameters
            return module(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                wanted = ctx.x, *ctx.parameters
                found = torch.autograd.grad(ctx.module(ctx.x), wanted, grad, materialize_grads=True)
            return None, found[0], found[1], -found[2]

    module = torch.nn.Linear(6, 6)
    at = {5: lambda x: Adjoint.apply(module, x, *module.parameters())}
    report = check(network(fw, at), weights(fw))
    assert_named(report, Adjoint.backward, "parameters[1]", "sign")
    assert len(report.checked) == 9


@torch.library.custom_op("edgewise_tests::shifted_cube", mutates_args=())
def shifted_cube(shift: float, base: Tensor) -> Tensor:
    return (base + shift) ** 3


def keep_base(ctx, inputs, output):
    ctx.base = inputs[1] + inputs[0]


def cube_backward(ctx, grad):
    return None, grad * ctx.base**2


shifted_cube.register_autograd(cube_backward, setup_context=keep_base)
shifted_cube.register_fake(lambda shift, base: torch.empty_like(base))


@torch.library.custom_op("edgewise_tests::difference", mutates_args=())
def difference(pair: list[Tensor]) -> Tensor:
    return pair[0] - pair[1]


def difference_backward(ctx, grad):
    return [grad, grad]


difference.register_autograd(difference_backward)


@pytest.mark.parametrize("wrapper", ["plain", "compiled"])
def test_an_op_of_torch_library(wrapper):
    layer = WRAPPERS[wrapper](lambda x: shifted_cube(0.1, x))
    assert_named(check(network(fw, {5: layer}), weights(fw)), cube_backward, "base", "factor")


def test_an_op_of_torch_library_that_takes_a_list():
    report = check(network(fw, {5: lambda x: difference([x, x.sin()])}), weights(fw))
    assert_named(report, difference_backward, "pair[1]", "sign")


@torch.library.custom_op("edgewise_tests::multiples", mutates_args=())
def multiples(base: Tensor, *, factor: float) -> list[Tensor]:
    return [base.clone(), factor * base]


def multiples_backward(ctx, grads):
    return grads[0] - 3 * grads[1]


multiples.register_autograd(multiples_backward)


def test_an_op_of_torch_library_that_takes_a_keyword_and_returns_a_list():
    report = check(network(fw, {5: lambda x: multiples(x, factor=3.0)[1]}), weights(fw))
    assert_named(report, multiples_backward, "base", "sign")


def test_the_check_of_a_rule_leaves_its_buffers_and_torch_as_they_were():
    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, module):
            module.running_mean += 1
            return x + torch.rand(())

        @staticmethod
        def backward(ctx, grad):
            return -grad, None

    module, random_state = torch.nn.BatchNorm1d(6, affine=False), torch.get_rng_state()
    report = check(network(fw, {5: lambda x: Counting.apply(x, module)}), weights(fw))
    assert_named(report, Counting.backward, "x", "sign")
    assert not module.running_mean.any()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert "__getattribute__" not in vars(type(Counting))
    assert "__init__" not in vars(torch.autograd.function.BackwardCFunction)


@pytest.mark.parametrize("factor", [2, 3])
def test_a_rule_that_attaches_a_gradient_is_reported_with_the_whole_derivative(factor):
    """As in POT's `set_gradients`, the forward pass returns a value that was computed before."""

    class Attach(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, gradient, x):
            ctx.gradient = gradient
            return value

        @staticmethod
        def backward(ctx, grad):
            return None, None, grad * ctx.gradient

    def square(x):
        with torch.no_grad():
            value, gradient = x**2, factor * x
        return Attach.apply(value, gradient, x)

    report = check(square, fw.array([1.75], "float64"))
    assert report.ok == (factor == 2)
    if not report.ok:
        assert re.search(r"measured +3\.5\b", str(report))
