"""Tensors, modules and optimizers are restored, however a step changes them."""

import contextlib
import functools

import pytest
import torch
from torch import nn

from edgewise import find_nonfinite, find_perturbation, find_precision_loss
from tests import standin
from tests.core.diagnostics import (
    EAGER,
    Cases,
    assert_ok,
    each,
    each_eager_diagnostic,
    needs_inductor,
)
from tests.core.snapshots import assert_harmless, assert_same, snapshot
from tests.frameworks import check
from tests.processes import isolated

# Each returns a function, its arguments and its state.
HEALTHY = Cases()
# For these, a complaint from check_grad would be fair.
ODD = Cases()
MODEL = OPTIMIZER = None


def train(model, optimizer, x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def with_adam():
    model = nn.Linear(2, 1)
    return model, torch.optim.Adam(model.parameters())


@HEALTHY.add
def weights_rebound_through_data():
    def step(model, x):
        loss = model(x).square().mean()
        loss.backward()
        for weight in model.parameters():
            weight.data = weight.data.add(weight.grad, alpha=-0.1)
        return loss

    model = nn.Linear(2, 1)
    return step, [model, torch.randn(4, 2)], model


@ODD.add
def a_frozen_ema_rebound_through_data():
    def step(student, teacher, x):
        teacher.weight.data = teacher.weight.data.lerp(student.weight.data, 0.1)
        return (student(x) - teacher(x)).square().mean()

    models = [nn.Linear(2, 1), nn.Linear(2, 1).requires_grad_(False)]
    return step, [*models, torch.randn(4, 2)], models


@ODD.add
def a_critic_frozen_for_part_of_the_step():
    def step(actor, critic, x):
        critic.requires_grad_(False)
        loss = critic(actor(x)).mean()
        loss.backward()
        critic.requires_grad_(True)
        return loss

    models = [nn.Linear(2, 2), nn.Linear(2, 1)]
    return step, [*models, torch.randn(4, 2)], models


@ODD.add
def a_layer_that_the_step_freezes():
    def loss(model, x):
        model[0].requires_grad_(False)
        return model(x).mean()

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    return loss, [model, torch.randn(4, 2)], model


@HEALTHY.add
def a_shape_changed_in_place():
    x = torch.ones(2)
    return lambda model, x: model(x.unsqueeze_(0)), [nn.Linear(2, 1), x], x


@ODD.add
def sparse_gradients_and_momentum(foreach=None):
    if standin.is_active():
        pytest.skip("the stand-in has no sparse tensors")
    table = nn.Embedding(3, 2, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), 0.1, momentum=0.9, foreach=foreach)
    state = [table, optimizer, torch.tensor([1])]
    train(*state)
    return train, state, state


@ODD.add
def a_hook_put_on_a_weight():
    def step(model, x):
        model.weight.register_hook(lambda gradient: gradient / 2)
        loss = model(x).sum()
        loss.backward()
        return loss

    model = nn.Linear(2, 1)
    return step, [model, torch.ones(2)], model


@HEALTHY.add
def a_hook_put_on_a_module():
    def loss(model, x):
        model.register_forward_hook(lambda module, inputs, output: output / 2)
        return model(x)

    model = nn.Linear(2, 1)
    return loss, [model, torch.ones(2)], model


@HEALTHY.add
def a_model_switched_to_eval():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    return lambda x: model.eval()(x), [torch.ones(2)], model


@HEALTHY.add
def a_buffer_registered_on_first_use():
    class Positions(nn.Linear):
        def forward(self, x):
            if not hasattr(self, "table"):
                self.register_buffer("table", torch.rand(2), persistent=False)
            return super().forward(x + self.table)

    model = Positions(2, 1)
    return model, [torch.ones(2)], model


@HEALTHY.add
def a_kv_cache_written_by_slices():
    class Decoder(nn.Linear):
        def forward(self, x):
            self.keys[self.length] = x
            self.length += 1
            return super().forward(self.keys.sum(0))

    model = Decoder(2, 1)
    model.keys, model.length = torch.zeros(4, 2), 0
    return model, [torch.ones(2)], model


@HEALTHY.add
def a_hidden_state_carried_between_calls():
    class Stateful(nn.RNNCell):
        hidden = None

        def forward(self, x):
            hidden = super().forward(x, self.hidden)
            self.hidden = hidden.detach()
            return hidden

    model = Stateful(2, 2)
    return model, [torch.ones(2)], model


@HEALTHY.add
def views_of_one_flat_buffer():
    flat = torch.zeros(4)
    counts, totals = flat[:2], flat[1:]

    def step(x):
        counts.add_(1)
        torch.add(totals, 2, out=totals)
        return x.sin() * flat.sum()

    return step, [torch.ones(2, requires_grad=True)], flat


@ODD.add
def the_power_iteration_of_spectral_norm():
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
    with torch.no_grad():
        model.parametrizations.weight.original.normal_()
    return model, [torch.ones(3)], model


@ODD.add
def rows_that_an_embedding_renormalizes():
    table = nn.Embedding(3, 4, max_norm=0.1)
    return table, [torch.tensor([0, 2])], table


@HEALTHY.add
def gradients_clipped_and_then_dropped():
    model, optimizer = with_adam()
    model(torch.ones(2)).backward()

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step, [torch.randn(4, 2)], [model, optimizer]


@HEALTHY.add
def a_global_model_that_a_method_trains():
    global MODEL, OPTIMIZER
    MODEL, OPTIMIZER = with_adam()

    class Trainer:
        def step(self, x):
            return train(MODEL, OPTIMIZER, x)

    return Trainer().step, [torch.ones(2)], [MODEL, OPTIMIZER]


@HEALTHY.add
def a_model_in_a_default_argument():
    state = with_adam()
    return lambda x, state=state: train(*state, x), [torch.ones(2)], state


@HEALTHY.add
def a_scheduler_bound_by_partial():
    def step(model, optimizer, x, *, scheduler):
        loss = train(model, optimizer, x)
        scheduler.step()
        return loss

    model, optimizer = with_adam()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    bound = functools.partial(step, model, optimizer, scheduler=scheduler)
    return bound, [torch.ones(2)], [model, optimizer, scheduler]


@pytest.mark.sweep("diagnose")
@each_eager_diagnostic
@each(HEALTHY)
def test_a_healthy_step_is_ok_and_undone(case, diagnose):
    assert_ok(assert_harmless(case, diagnose))


@pytest.mark.sweep("diagnose")
@each_eager_diagnostic
@each(ODD)
def test_an_odd_step_is_undone(case, diagnose):
    report = assert_harmless(case, diagnose)
    assert diagnose is check or report.ok, str(report)


@each_eager_diagnostic
def test_sparse_momentum_is_restored_after_foreach_ops_which_are_the_default_on_a_gpu(diagnose):
    assert_harmless(lambda: sparse_gradients_and_momentum(foreach=True), diagnose)


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_a_write_to_a_sparse_tensor_that_keeps_its_version_is_undone(layout):
    if standin.is_active():
        pytest.skip("the stand-in has no sparse tensors")

    def double(matrix):
        matrix.data.mul_(2)
        return matrix.to_dense()

    matrix = torch.eye(3).to_sparse(layout=layout)
    find_nonfinite(double, matrix)
    assert matrix.to_dense().equal(torch.eye(3))


@each_eager_diagnostic
def test_a_graph_that_the_caller_holds_still_leads_to_the_weights(diagnose):
    model = nn.Linear(2, 2)
    hidden = model(torch.randn(2)).sin()
    (expected,) = torch.autograd.grad(hidden.sum(), model.weight, retain_graph=True)
    diagnose(lambda hidden: model(hidden), hidden)
    hidden.sum().backward()
    assert model.weight.grad.equal(expected)


@each_eager_diagnostic
def test_a_lazy_module_stays_lazy_and_its_neighbour_keeps_its_gradient(diagnose):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(1)), torch.ones(2)
    model[0](x).sum().backward()
    before = snapshot(model[0])
    # Refusing it is fair.
    with contextlib.suppress(ValueError):
        diagnose(model, x)
    assert_same(before, snapshot(model[0]))
    assert nn.parameter.is_lazy(model[1].weight)
    assert model(x).shape == (1,)


@pytest.mark.any_device
def test_a_layer_on_the_meta_device_does_not_stop_the_undoing():
    model = nn.ModuleList([nn.Linear(2, 2, device="meta"), nn.Linear(2, 1)])
    before = snapshot(model[1])
    find_nonfinite(lambda model: model[1].weight.data.add_(1), model)
    assert_same(before, snapshot(model[1]))


def a_quantizer_that_resizes_its_buffers():
    from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

    quantizer = FakeQuantize(
        MovingAveragePerChannelMinMaxObserver,
        -128,
        127,
        dtype=torch.qint8,
        qscheme=torch.per_channel_symmetric,
    )
    return quantizer, [torch.randn(3, 2, requires_grad=True)], quantizer


# A tensor that is restored at the wrong size ends the process.
@isolated()
def test_buffers_that_are_resized_are_restored():
    for diagnose in EAGER.values():
        report = assert_harmless(a_quantizer_that_resizes_its_buffers, diagnose)
        if diagnose is find_precision_loss:
            assert ["fake_quantize" in entry.what for entry in report.unchecked] == [True]
        else:
            assert diagnose is check or report.ok, str(report)


@needs_inductor
def test_what_inductor_writes_is_restored_and_the_step_stays_compiled():
    @torch.compile
    def decay(weight, x):
        # Inductor does this with no operation that a mode could see.
        weight.mul_(x)
        return weight.sum() + torch.compiler.is_compiling()

    weight, x = torch.ones(2), torch.full((2,), 2.0)
    assert_ok(find_nonfinite(lambda x: decay(weight, x), x))
    assert weight.tolist() == [1, 1]
    assert decay(weight, x) == 5


def test_what_pytorch_generates_as_it_traces_is_not_user_code():
    """Otherwise the compiler's own objects, which such code leads to, would count as results."""
    from functorch.compile import aot_function, nop

    def compiling_late(graph, inputs):
        return lambda *args: aot_function(graph, nop)(*args)

    def printing(x):
        print(x)
        return x.sin()

    report = find_perturbation(torch.compile(printing, backend=compiling_late), torch.randn(3))
    assert (report.ok, report.eager_to_silent) == (True, ()), str(report)
