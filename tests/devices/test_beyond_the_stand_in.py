"""What only a real GPU has: Triton, CUDA graphs, streams, fused optimizers and NCCL."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import edgewise as ew
from tests import standin
from tests.devices import models

pytestmark = pytest.mark.skipif(standin.is_active(), reason="needs a real GPU")

ignore_torch_warnings = pytest.mark.filterwarnings("ignore::UserWarning:torch")

DIAGNOSTICS = [ew.find_nonfinite, ew.find_precision_loss, ew.find_promotions]


@pytest.fixture(scope="module")
def triton_square():
    """Squares a vector with a Triton kernel, whose backward pass multiplies by `factor`."""
    triton = pytest.importorskip("triton")
    global tl
    import triton.language as tl

    @triton.jit
    def multiply(left, right, out, factor, size):
        at = tl.arange(0, 64)
        product = tl.load(left + at, at < size) * tl.load(right + at, at < size) * factor
        tl.store(out + at, product, at < size)

    def product(left, right, factor):
        out = torch.empty_like(left)
        multiply[(1,)](left.contiguous(), right.contiguous(), out, factor, left.numel())
        return out

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            ctx.save_for_backward(x)
            return product(x, x, 1.0)

        @staticmethod
        def backward(ctx, grad):
            return product(ctx.saved_tensors[0], grad, ctx.factor), None

    Square.multiply = multiply
    return Square


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("factor", "is_right"), [(2.0, True), (2.4, False)])
def test_the_backward_pass_of_a_triton_kernel_is_judged(triton_square, factor, is_right, dtype):
    x = torch.randn(40, dtype=dtype, requires_grad=True)
    report = ew.check_grad(lambda x: triton_square.apply(x, factor), x, raise_exception=False)
    assert (report.ok, report.verdict == "wrong") == (is_right, not is_right), str(report)


def test_a_triton_kernel_is_compared_with_its_reference(triton_square):
    x = torch.randn(40, requires_grad=True)
    right = ew.find_divergence(torch.square, lambda x: triton_square.apply(x, 2.0), x, grad=True)
    wrong = ew.find_divergence(torch.square, lambda x: triton_square.apply(x, 2.4), x, grad=True)
    assert (right.verdict, wrong.verdict) == ("same", "different"), f"{right}\n{wrong}"


def test_an_overflow_in_a_triton_kernel_is_not_blamed_on_a_later_line(triton_square):
    x = torch.full((4,), 1e30)
    report = ew.find_nonfinite(lambda x: triton_square.apply(x, 2.0).sin(), x)
    assert not report.ok, str(report)
    assert not (report.origin and report.origin.op == "sin"), str(report)
    assert "custom kernel" in str(report)


@pytest.mark.parametrize("diagnostic", DIAGNOSTICS)
def test_a_write_by_a_triton_kernel_is_undone(triton_square, diagnostic):
    state = torch.full((8,), 3.0)

    def step(x):
        triton_square.multiply[(1,)](state, x, state, 1.0, 8)
        return state.sum()

    diagnostic(step, torch.full((8,), 2.0))
    assert state.tolist() == [3.0] * 8


def _weights_after(make_step, interfere, steps=5):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))
    step, batches = make_step(model), torch.randn(steps, 8, 16)
    for number, batch in enumerate(batches):
        if number == steps - 2:
            interfere(step, batch)
        step(batch)
    return [weight.tolist() for weight in model.parameters()]


def _step(model, forward=None, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)

    def step(batch):
        optimizer.zero_grad()
        loss = (forward or model)(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach().clone()

    return step


def _on_a_side_stream(model):
    stream, step = torch.cuda.Stream(), _step(model)

    def run(batch):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            loss = step(batch)
        torch.cuda.current_stream().wait_stream(stream)
        return loss

    return run


def _captured(model):
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    static, graph, stream = torch.zeros(8, 16), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def update():
        optimizer.zero_grad()
        loss = model(static).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        update()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        loss = update()

    def step(batch):
        static.copy_(batch)
        graph.replay()
        return loss.clone()

    step.keeps = update
    return step


STEPS = {
    "fused optimizer": lambda model: _step(model, fused=True),
    "side stream": _on_a_side_stream,
    "inductor": lambda model: _step(model, torch.compile(model)),
    "reduce-overhead": lambda model: _step(model, torch.compile(model, mode="reduce-overhead")),
}


@ignore_torch_warnings
@pytest.mark.parametrize("make_step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("diagnostic", DIAGNOSTICS)
def test_a_diagnosed_run_ends_where_a_plain_one_does(make_step, diagnostic):
    torch.compiler.reset()
    assert _weights_after(make_step, diagnostic) == _weights_after(make_step, lambda *_: None)


@ignore_torch_warnings
@pytest.mark.parametrize("make_step", STEPS.values(), ids=STEPS)
def test_a_watched_run_goes_on_as_if_a_bad_batch_had_not_come(make_step):
    def bad_step(step, batch):
        with pytest.raises(ew.NonfiniteError):
            step(batch / 0)

    torch.compiler.reset()
    watched = _weights_after(lambda model: ew.watch(make_step(model)), bad_step)
    assert watched == _weights_after(make_step, lambda *_: None)


@ignore_torch_warnings
@pytest.mark.parametrize("make_step", [*STEPS.values(), _captured], ids=[*STEPS, "captured graph"])
def test_check_training_changes_nothing_and_finds_nothing(make_step):
    torch.compiler.reset()
    with ew.check_training() as check:
        checked = _weights_after(make_step, lambda *_: None)
    assert not check.report.findings, str(check.report)
    is_listed = any("CUDA graph" in item.what for item in check.report.unchecked)
    assert is_listed == (make_step is _captured), str(check.report)
    assert checked == _weights_after(make_step, lambda *_: None)


@ignore_torch_warnings
@pytest.mark.parametrize("diagnostic", DIAGNOSTICS)
def test_a_captured_step_is_stopped_before_it_changes_anything(diagnostic):
    def diagnose(step, batch):
        with pytest.raises(RuntimeError, match="uncaptured step"):
            diagnostic(step, batch)

    assert _weights_after(_captured, diagnose) == _weights_after(_captured, lambda *_: None)


@ignore_torch_warnings
def test_watch_runs_a_captured_step_and_does_not_claim_to_roll_it_back():
    watched = _weights_after(lambda model: ew.watch(_captured(model)), lambda *_: None)
    assert watched == _weights_after(_captured, lambda *_: None)
    with pytest.raises(ew.NonfiniteError) as caught:
        _weights_after(lambda model: ew.watch(_captured(model)), lambda step, x: step(x / 0))
    message = " ".join(str(caught.value).split())
    assert "resume from a checkpoint" in message
    assert "was rolled back" not in message


@pytest.mark.parametrize("diagnostic", [ew.find_nonfinite, ew.find_precision_loss])
def test_a_replayed_graph_is_not_called_healthy(diagnostic):
    x, graph = torch.full((4,), -1.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ((x + 1e7) - 1e7).log().nan_to_num()

    def replay(values):
        x.copy_(values)
        graph.replay()
        return y.clone()

    with pytest.raises(RuntimeError, match="uncaptured step"):
        diagnostic(replay, torch.tensor([-1.0, 1.3, 2.6, 0.7]))


@ignore_torch_warnings
@pytest.mark.parametrize("build", [models.encoder, models.convolutions])
def test_a_model_that_inductor_compiled_is_healthy(build):
    task = build()
    task.model.eval()
    compiled = torch.compile(task.model)
    for report in (
        ew.find_divergence(task.model, compiled, task.batch),
        ew.check_grad(compiled, task.batch),
        ew.find_nonfinite(compiled, task.batch, grad=True),
    ):
        assert report.ok, str(report)


def test_a_step_over_nccl(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:

        def make_step(model):
            return _step(model, nn.parallel.DistributedDataParallel(model))

        def diagnose(step, batch):
            assert ew.find_nonfinite(step, batch).ok

        assert _weights_after(make_step, diagnose) == _weights_after(make_step, lambda *_: None)
    finally:
        dist.destroy_process_group()
