import gc
import itertools
import shutil
import time
from functools import partial
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from edgewise import find_perturbation
from edgewise._checks.perturbation.differences import differences
from edgewise._core import progress
from edgewise._core.gpu import GpuEffects
from edgewise._core.location import Site
from edgewise._core.outputs import Output, Outputs
from tests.cases.casebook import cases_about, marked_lines

variants = import_module("edgewise._checks.perturbation.in_jax.variants")

CAUSES = {
    "fma": "fused multiply-add",
    "reciprocal": "algebraic rewrite",
    "rsqrt": "algebraic rewrite",
    "loop_inlining": "loop inlining",
    "library_fusion": "fused reduction",
}
X = np.arange(1, 257, dtype=np.float32)


def on_gpu():
    return jax.default_backend() == "gpu"


def blamed(report):
    return [(culprit.filename, culprit.lineno) for culprit in report.culprits]


def values_of(case, fn, args):
    """Each result, in float64, which holds the values of every other float dtype exactly."""
    if case.framework == "jax":
        return [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(fn(*args))]
    return [fn(*args).double().numpy(force=True)]


def assert_true_values(found, before, after):
    """`found` says of each result that differs just what these two runs show."""
    pairs = [(a, b) for a, b in zip(before, after, strict=True) if a.tobytes() != b.tobytes()]
    assert len(found) == len(pairs)
    for difference, (old, new) in zip(found, pairs, strict=True):
        is_changed = old.view(np.int64) != new.view(np.int64)
        assert (difference.count, difference.size) == (is_changed.sum(), old.size)
        assert difference.appeared == (np.isfinite(old) & ~np.isfinite(new)).sum()
        assert difference.vanished == (~np.isfinite(old) & np.isfinite(new)).sum()
        at = difference.index
        np.testing.assert_equal((difference.before, difference.after), (old[at], new[at]))
        if np.isfinite([old, new]).all():
            assert abs(new - old)[at] == abs(new - old).max()
            assert difference.scaled_error == abs(new - old).max() / np.abs([old, new]).max()


def true_cause(case, fn, args):
    if case.framework == "torch":
        return "graph break"
    if case.mechanism == "fma" and (on_gpu() or jax.__version_info__ >= (0, 12, 1)):
        # There, some multiply-adds are fused even in unoptimized machine code.
        unoptimized = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
        one, other = (values_of(case, unoptimized(f), args) for f in (fn, fn.plain))
        if [x.tobytes() for x in one] != [x.tobytes() for x in other]:
            return "kernel fusion"
    return CAUSES[case.mechanism]


# Other cases have the same mechanisms, and the site's examples run programs like these.
SAMPLED = ("argmax_flips_", "bin_index_", "training_run_")
CASES = [
    pytest.param(case, marks=[pytest.mark.sweep("case")] * case.build.__name__.startswith(SAMPLED))
    for case in cases_about("perturb")
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_known_case_agrees_with_its_version_without_prints(case, capfd):
    if case.framework == "torch" and not shutil.which("g++"):
        pytest.skip("torch.compile needs a C++ compiler")
    fn, args = case.build()
    report = find_perturbation(fn, *args)
    printed = capfd.readouterr().out.splitlines()
    assert [line for line in printed if not line.startswith("find_perturbation: tried")] == []
    compile_ = jax.jit if case.framework == "jax" else torch.compile
    printing, silent = (values_of(case, compile_(f), args) for f in (fn, fn.plain))
    changed = [x.tobytes() for x in printing] != [x.tobytes() for x in silent]
    assert (report.changed, report.ok) == (changed, not changed)
    assert blamed(report) == marked_lines(case.build) * changed
    assert report.cause == (true_cause(case, fn, args) if changed else None)
    jax.effects_barrier()
    assert_true_values(report.differences, silent, printing)
    with jax.disable_jit():
        eager = values_of(case, fn.plain, args)
    assert_true_values(report.eager_to_silent, eager, silent)
    assert_true_values(report.eager_to_printing, eager, printing)
    assert "" != report.silent_code != report.printing_code


def ratio(x, squared, watch=lambda norm: jax.debug.print("{}", norm)):  # <- here
    norm = jnp.sqrt(squared)
    watch(norm)
    return x / norm


def in_a_rule(x, squared):
    rule = jax.custom_vjp(lambda x: x)

    def backward(x, grad):
        jax.debug.print("{}", grad)
        return (grad * ratio(x, squared),)

    rule.defvjp(lambda x: (x, x), backward)
    return jax.grad(lambda x: rule(x).sum())(x)


WRAPPERS = {
    "jitted": jax.jit(ratio, donate_argnums=0),
    "nested jit": lambda x, s: -jax.jit(jax.jit(ratio))(x, s),
    "scan": lambda x, s: jax.lax.map(lambda row: ratio(*row), (x.reshape(4, 64), s.reshape(4, 64))),
    "while": lambda x, s: jax.lax.while_loop(
        lambda c: c[0] < 1, lambda c: (c[0] + 1, ratio(x, c[1])), (0, s)
    ),
    "cond": lambda x, s: jax.lax.cond(x[0] > 0, ratio, jnp.add, x, s),
    "checkpoint": jax.checkpoint(ratio),
    "gradient": lambda x, s: jax.grad(lambda w: (ratio(x, s) * w).sum())(x),
    "backward rule": in_a_rule,
    "a step that logs": lambda x, s: np.asarray(jax.jit(ratio)(x, s)).tolist(),
    "an eager loop": lambda x, s: np.asarray(
        jax.lax.map(lambda row: ratio(*row), (x[None], s[None]))
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_print_is_found_inside(name, capfd):
    x = jnp.asarray(X)
    report = find_perturbation(WRAPPERS[name], x, x * x)
    assert (report.changed, blamed(report)) == (True, marked_lines(ratio)), str(report)
    assert report.cause == "algebraic rewrite"
    assert "callback" not in report.silent_code.partition("ENTRY")[2]
    assert (capfd.readouterr().out, x.is_deleted()) == ("", False)


def test_callbacks_and_breakpoints_count_and_do_not_run():
    seen = []
    for watch in (
        lambda norm: jax.debug.callback(seen.append, norm),
        lambda norm: jax.debug.breakpoint(num_frames=1),
        lambda norm: jax.debug.print("{}", norm, ordered=True),
    ):
        assert find_perturbation(ratio, X, X * X, watch, framework="jax").changed
    assert seen == []


def test_a_breakpoint_with_a_token():
    def fn(x, squared):
        return x / jax.debug.breakpoint(token=jnp.sqrt(squared), num_frames=1)  # <- here

    assert blamed(find_perturbation(fn, jnp.asarray(X), X * X)) == marked_lines(fn)


def test_one_among_dozens_with_linear_work_and_progress(monkeypatch, capsys):
    harmless = "".join(f"    jax.debug.print('{{}}', x[{i}])\n" for i in range(24))
    names = {"jax": jax, "ratio": ratio}
    exec(f"def fn(x, squared):\n{harmless}    return ratio(x, squared)", names)
    compilations, compile_ = [], variants._Variants._executable
    monkeypatch.setattr(
        variants._Variants, "_executable", lambda *a: compilations.append(1) or compile_(*a)
    )
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.delenv("EDGEWISE_PROGRESS")
    report = find_perturbation(names["fn"], jnp.asarray(X), X * X)
    assert (len(report.statements), blamed(report)) == (25, marked_lines(ratio))
    assert len(compilations) <= 25 + 17
    assert "statement 25 of 25" in capsys.readouterr().err


def test_statements_that_matter_only_together():
    op_by_op = X / jnp.sqrt(X * X)

    def fn(x, squared):
        def is_exact(x, squared, watch):
            return (ratio(x, squared, watch) == op_by_op).all()

        jax.debug.print("{}", x)
        one = is_exact(x, squared, lambda norm: jax.debug.print("{}", norm))  # <- here
        other = is_exact(2 * x, 4 * squared, lambda norm: jax.debug.print("{}", norm))  # <- here
        return one & other

    assert blamed(find_perturbation(fn, jnp.asarray(X), X * X)) == marked_lines(fn)


def test_a_cause_that_no_experiment_shows_is_unknown(monkeypatch):
    monkeypatch.setattr(variants, "_OPTIMIZATIONS", {"x": {"xla_disable_hlo_passes": "none"}})
    assert find_perturbation(ratio, jnp.asarray(X), X * X).cause == "unknown"


def test_no_statement_says_so_and_still_compares_with_eager():
    report = find_perturbation(ratio, jnp.asarray(X), X * X, lambda norm: None)
    assert (report.changed, report.ok, report.cause, report.statements) == (False, True, None, ())
    assert "no debug statement" in str(report)
    assert report.eager_to_silent[0].count > 0
    assert report.far_from_eager == ()


MAGNIFIERS = {
    "a rounding to an integer": jnp.floor,
    "a difference of near equals": lambda y: y - 1,
    "the edge of a domain": lambda y: jnp.sqrt(y - 1),
    "a tie": lambda y: (y >= 1).sum(),
}


@pytest.mark.parametrize("name", MAGNIFIERS)
@pytest.mark.parametrize("prints", [False, True])
def test_a_result_that_is_far_from_the_eager_one_is_the_headline(name, prints):
    def fn(x, squared):
        if prints:
            jax.debug.print("{}", x)
        return MAGNIFIERS[name](x / jnp.sqrt(squared)), x / jnp.sqrt(squared)

    args = jnp.asarray(X), jnp.asarray(X * X)
    report = find_perturbation(fn, *args)
    assert (report.changed, report.ok, len(report.eager_to_silent)) == (False, True, 2)
    assert str(report).startswith("The compiled result is far from the eager one")
    (far,) = report.far_from_eager
    eager, compiled = (np.asarray(f(*args)[0])[far.index] for f in (fn, jax.jit(fn)))
    np.testing.assert_equal((far.output, far.before, far.after), ("result [0]", eager, compiled))


def off_by(factor):
    """A compiler that gets every result wrong by a factor."""
    return lambda graph, _: lambda *args: [result * factor for result in graph(*args)]


@pytest.mark.parametrize(
    ("inside", "error", "is_far"),
    [
        (torch.float32, 2e-4, False),
        (torch.float32, 5e-4, True),
        (torch.bfloat16, 0.07, False),
        (torch.bfloat16, 0.12, True),
    ],
)
def test_far_is_half_the_digits_of_the_least_precise_dtype_inside(inside, error, is_far):
    fn = torch.compile(lambda x: x.to(inside).sin().float(), backend=off_by(1 + error))
    report = find_perturbation(fn, torch.ones(2))
    assert (len(report.eager_to_silent), len(report.far_from_eager)) == (1, is_far)
    assert ("far from" in str(report), report.notes) == (is_far, ())


def test_an_array_that_is_all_rounding_beside_the_others_is_not_far():
    def fn(x, squared):
        return x, 2 * x, x / jnp.sqrt(squared) - 1

    report = find_perturbation(fn, jnp.asarray(X), X * X)
    (difference,) = report.eager_to_silent
    # On a CPU the eager result is zero. On a GPU it is rounding error too, of either sign.
    is_all_rounding = difference.scaled_error >= 1 if on_gpu() else difference.scaled_error == 1
    assert (is_all_rounding, report.far_from_eager) == (True, ())


def test_random_numbers_are_named_when_the_result_is_far():
    # The compiler of PyTorch 2.11 ignores the default device here.
    fn = torch.compile(lambda x: x + torch.rand(2, device=x.device), backend=off_by(2))
    assert "random numbers" in find_perturbation(fn, torch.ones(2)).notes[0]


def test_the_same_call_gives_the_same_report():
    first, second = (find_perturbation(ratio, jnp.asarray(X), X * X) for _ in range(2))
    assert (first, first.eager_to_printing) == (second, ())
    assert "lambda norm" in first._repr_html_()


@pytest.mark.parametrize("when", ["running", "tracing"])
def test_a_function_that_varies_is_not_blamed_on_its_print(when):
    counter = itertools.count(1)

    def fn(x):
        if when == "tracing":
            return ratio(x, x * x) * next(counter)
        return ratio(x, x * x) * jax.pure_callback(lambda: np.float32(next(counter)), X[0])

    report = find_perturbation(fn, jnp.asarray(X))
    assert (report.changed, report.ok, report.culprits, report.cause) == (None, False, (), None)
    assert "differs from run to run" in " ".join(str(report).split())


def test_a_function_with_nothing_to_compare_is_refused():
    with pytest.raises(TypeError, match="at least one array"):
        find_perturbation(lambda x: None, jnp.ones(2))


@pytest.mark.parametrize(
    ("dtype", "eps"),
    [("bfloat16", 2**-7), ("float16", 2**-10), ("float32", 2**-23), ("float64", 2**-52)],
)
def test_how_a_difference_is_measured(dtype, eps):
    def run(*values):
        array = np.array(values, dtype if dtype == "float64" else "float32")
        return Outputs({"y": Output(array, "result", dtype)})

    (found,) = differences(run(-1, 4, np.nan, 2, 0), run(-1 - 3 * eps, 4, 1, np.inf, -0.0))
    assert (found.count, found.size, found.ulps, found.appeared, found.vanished) == (4, 5, 3, 1, 1)
    assert found.scaled_error == 3 * eps / 4


def recording_backend(graphs):
    """Stands in for a compiler that rounds differently when it sees the whole function."""

    def backend(graph, _):
        calls = sum(node.op.startswith("call") for node in graph.graph.nodes)
        graphs.append(calls)
        return lambda *args: [result + (calls >= 2) for result in graph(*args)]

    return backend


def test_torch_prints_in_callees_are_told_apart_and_the_code_is_restored(capsys):
    def halve(x, label="x"):
        x = x / 2
        print(label, x.sum().item())  # <- here
        return x

    def fn(x):
        print("start")
        return halve(x).neg()

    graphs, codes = [], (fn.__code__, halve.__code__)
    compiled = torch.compile(fn, backend=recording_backend(graphs))
    report = find_perturbation(compiled, torch.ones(2))
    assert (report.changed, len(report.statements)) == (True, 2)
    # It is the printed sum that moves this compiler, and an empty print has none.
    assert (blamed(report), report.cause) == (marked_lines(halve), "unknown")
    assert (fn.__code__, halve.__code__) == codes
    assert capsys.readouterr().out == ""
    printed = compiled(torch.ones(2))
    assert [(d.before, d.after) for d in report.differences] == [(0.5, printed[0].item())]
    assert capsys.readouterr().out.startswith("start\nx ")


def test_a_torch_module_with_dropout_and_a_buffer():
    class Model(torch.nn.BatchNorm1d):
        def forward(self, x):
            print(x)
            return torch.nn.functional.dropout(super().forward(x))

    model = Model(2)
    assert find_perturbation(torch.compile(model, backend="eager"), torch.randn(9, 2)).ok
    assert model.num_batches_tracked == 0


def test_a_torch_function_that_varies():
    calls = itertools.count()
    count = torch.compiler.disable(lambda: next(calls))
    fn = torch.compile(lambda x: x + count(), backend="eager")
    assert find_perturbation(fn, torch.ones(2)).changed is None


def test_a_print_without_source_is_unchecked():
    report = find_perturbation(eval("lambda x: print(x) or x + 1"), torch.ones(2))
    assert (report.changed, report.ok, len(report.unchecked)) == (None, False, 1)


def test_a_print_that_the_collector_has_frozen_is_unchecked():
    def printing(x):
        print(x)
        return x + 1

    gc.freeze()
    try:
        report = find_perturbation(printing, torch.ones(2))
    finally:
        gc.unfreeze()
    assert report.changed is None
    assert "gc.freeze" in report.unchecked[0].reason


def test_a_timer_that_the_step_stores_is_left_out_with_a_note():
    timers = {}

    def step(x):
        timers["last"] = time.perf_counter()
        return float(jax.jit(jnp.sum)(x))

    report = find_perturbation(step, jnp.ones(3))
    assert report.ok, str(report)
    assert "timers['last']" in report.notes[0]


def test_torch_is_still_compiled_after_deterministic_algorithms_have_failed(monkeypatch):
    @torch.compiler.disable
    def without_a_deterministic_kernel(x):
        if torch.are_deterministic_algorithms_enabled():
            raise RuntimeError("no deterministic implementation")
        return x

    def fn(x):
        y = without_a_deterministic_kernel(x * 2) / 2
        print(y.sum().item())
        return y.neg()

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=recording_backend([])))
    expected = find_perturbation(fn, torch.ones(2))
    assert expected.changed

    def as_on_a_gpu(self, framework, init=GpuEffects.__init__):
        init(self, framework)
        self.atomic = Site("index_add", ())

    monkeypatch.setattr(GpuEffects, "__init__", as_on_a_gpu)
    assert find_perturbation(fn, torch.ones(2)).differences == expected.differences
