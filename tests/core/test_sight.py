"""A bug is seen wherever its result goes, and what edgewise cannot see is unchecked."""

import collections
import dataclasses
import runpy
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from jax.sharding import AxisType, PartitionSpec
from torch import nn

from edgewise import find_nonfinite, find_perturbation, find_promotions
from edgewise._backends.jax import kernels
from edgewise._backends.jax.journal import JaxJournal
from edgewise._core.call import describe_call
from tests.cases.casebook import marked_lines
from tests.core.diagnostics import (
    HAS_NNX,
    assert_born_in,
    assert_born_in_or_unchecked,
    lines_of,
    needs_nnx,
)
from tests.frameworks import check

if HAS_NNX:
    from flax import nnx

MODEL = OPTIMIZER = LAST = None


@dataclasses.dataclass
class Output:
    loss: object


@dataclasses.dataclass(slots=True)
class Slotted:
    loss: object


HOLDERS = {
    "dataclass": Output,
    "slots": Slotted,
    "namespace": lambda value: types.SimpleNamespace(loss=value),
    "UserDict": lambda value: collections.UserDict(loss=value),
    "deque": lambda value: collections.deque([value]),
    "nested": lambda value: {"outputs": [Output((value,))]},
}


def log(fw, x):
    return fw.xp.log(x)  # <- here


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_nan_array_is_seen_in_whatever_is_returned(holder, fw):
    report = find_nonfinite(lambda x: HOLDERS[holder](log(fw, x)), fw.constant([1.0, -1.0]))
    assert_born_in(report, log)


def test_a_nan_float_is_seen_in_a_dataclass(fw):
    report = find_nonfinite(lambda x: Output(log(fw, x).sum().item()), fw.constant([1.0, -1.0]))
    assert_born_in(report, log)


@pytest.mark.parametrize("finish", [np.mean, np.copy], ids=["scalar", "array"])
def test_a_nan_that_went_to_numpy_is_seen(finish, fw):
    def evaluate(x):
        y = log(fw, x)
        return finish(y.numpy(force=True) if isinstance(y, torch.Tensor) else np.asarray(y))

    assert_born_in_or_unchecked(find_nonfinite(evaluate, fw.constant([1.0, -1.0])), log)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_wrong_gradient_is_seen_in_whatever_is_returned(holder, fw):
    report = check(lambda x: (x * 1, HOLDERS[holder](x * fw.stop(x))), fw.array([1.0, 2.0]))
    assert report.verdict == "wrong", str(report)


@pytest.mark.parametrize("place", ["attribute", "list", "dict", "nonlocal", "global", "class"])
def test_a_nan_that_is_only_stored_is_seen(place, fw):
    class Trainer:
        best = None

        def step(self, x):
            global LAST
            nonlocal last
            value = log(fw, x)
            if place == "attribute":
                self.params = value
            elif place == "list":
                history.append(value)
            elif place == "dict":
                metrics["loss"] = value
            elif place == "nonlocal":
                last = value
            elif place == "global":
                LAST = value
            else:
                Trainer.best = value
            return x

    trainer, history, metrics, last = Trainer(), [], {}, None
    assert_born_in(find_nonfinite(trainer.step, fw.constant([1.0, -1.0])), log)
    assert (vars(trainer), history, metrics) == ({}, [], {})
    assert last is LAST is Trainer.best is None


def corrupt(model, optimizer, x):
    """The loss is finite, and the weights are not afterwards."""
    loss = (model(x) * 0).sqrt().sum()  # <- here
    loss.backward()
    optimizer.step()
    return loss


@pytest.mark.parametrize("way", ["global", "default", "class attribute"])
def test_a_nan_in_the_weights_is_seen_however_they_are_reached(way, monkeypatch):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monkeypatch.setitem(globals(), "MODEL", model)
    monkeypatch.setitem(globals(), "OPTIMIZER", optimizer)

    class Script:
        def step(self, x):
            return corrupt(MODEL, OPTIMIZER, x)

    class Shared:
        state = model, optimizer

    step = {
        "global": Script().step,
        "default": lambda x, state=(model, optimizer): corrupt(*state, x),
        "class attribute": lambda x: corrupt(*Shared.state, x),
    }[way]
    assert_born_in(find_nonfinite(step, torch.ones(2)), corrupt)
    assert model.weight.isfinite().all()


def test_grad_may_be_asked_of_a_step_that_calls_backward_itself():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    assert_born_in(find_nonfinite(corrupt, model, optimizer, torch.ones(2), grad=True), corrupt)


def test_a_nan_written_to_a_ref_is_seen():
    def write(ref, x):
        ref[...] = jnp.log(x)  # <- here
        return x

    assert_born_in(find_nonfinite(write, jax.new_ref(jnp.zeros(2)), -jnp.ones(2)), write)


def test_a_nan_is_followed_through_a_ref():
    def staged(x):
        scratch = jax.new_ref(jnp.zeros(2))
        scratch[...] = jnp.log(x)  # <- here
        return 2 * scratch[...]

    assert_born_in(find_nonfinite(jax.jit(staged), jnp.array([1.0, -1.0])), staged)


@needs_nnx
@pytest.mark.parametrize("way", ["closure", "jitted closure", "cached_partial"])
def test_a_nan_in_the_weights_of_a_bound_nnx_model_is_seen(way):
    def step(model, optimizer, x):
        def length(model):
            return jnp.linalg.norm(model(x), axis=-1).sum()  # <- here

        loss, gradients = nnx.value_and_grad(length)(model)
        optimizer.update(model, gradients)
        return loss

    model, jitted = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.jit(step)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    bound = {
        "closure": lambda x: step(model, optimizer, x),
        "jitted closure": lambda x: jitted(model, optimizer, x),
        "cached_partial": nnx.cached_partial(jitted, model, optimizer),
    }[way]
    assert_born_in_or_unchecked(find_nonfinite(bound, jnp.array([[1.0, 2.0], [0.0, 0.0]])), step)
    assert jnp.isfinite(model.kernel[...]).all()


def divide(x, squares):
    norm = jnp.sqrt(squares)
    jax.debug.print("{}", norm)  # <- here
    return x / norm


def test_a_print_that_changes_only_what_is_stored_is_blamed():
    class Trainer:
        def step(self, squares):
            self.params = divide(self.params, squares)
            return squares

    trainer, x = Trainer(), jnp.arange(1.0, 257.0)
    trainer.params = x
    assert find_perturbation(divide, x, x * x).changed
    report = find_perturbation(trainer.step, x * x)
    assert lines_of(*report.culprits) == marked_lines(divide), str(report)
    assert trainer.params.tolist() == x.tolist()


def sharded(function):
    mesh, spec = jax.make_mesh((1,), ("data",), (AxisType.Auto,)), PartitionSpec("data")
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec))


def upcast(x):
    return x * jnp.ones(x.shape, jnp.float32)  # <- here


def test_a_promotion_inside_shard_map_is_seen():
    report = find_promotions(sharded(upcast), jnp.ones(4, jnp.bfloat16))
    assert lines_of(*report.promotions) == marked_lines(upcast), str(report)


def project(x):
    return x @ x.T  # <- here


def test_tf32_inside_shard_map_is_seen(monkeypatch):
    monkeypatch.setattr(kernels, "has_tf32", lambda: True)
    journal = JaxJournal(describe_call(sharded(project), (jnp.ones((2, 2)),), None, None))
    with journal.undoing(), jax.default_matmul_precision("default"):
        journal.execute(journal.invoke, lambda op: op.run())
    assert journal.gpu.tf32 is not None
    assert lines_of(journal.gpu.tf32.lines[0]) == marked_lines(project)


@pytest.fixture
def unknown_primitive():
    """Under this option `jax.checkpoint` binds another primitive than its usual one."""
    if not hasattr(jax.config, "jax_remat3"):
        pytest.skip("this JAX has no jax_remat3")
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    yield jax.checkpoint
    jax.config.update("jax_remat3", before)


def test_a_promotion_inside_an_unknown_primitive_is_seen(unknown_primitive):
    report = find_promotions(unknown_primitive(upcast), jnp.ones(2, jnp.bfloat16))
    assert lines_of(*report.promotions) == marked_lines(upcast), str(report)


def test_a_print_inside_an_unknown_primitive_is_seen(unknown_primitive):
    x = jnp.arange(1.0, 257.0)
    report = find_perturbation(unknown_primitive(divide), x, x * x)
    assert report.unchecked or lines_of(*report.statements) == marked_lines(divide), str(report)


def test_a_nan_inside_an_unknown_primitive_is_not_blamed_on_its_caller(unknown_primitive):
    def square_root(x):
        return jnp.sqrt(x)  # <- here

    report = find_nonfinite(
        lambda x: unknown_primitive(square_root)(x).sum(), jnp.array([4.0, -1.0])
    )
    assert_born_in_or_unchecked(report, square_root)


@pytest.mark.parametrize("folder", ["plain", "my_flax_project", "jax", "torch", "edgewise"])
def test_a_promotion_is_found_whatever_its_folder_is_called(folder, fw, tmp_path):
    path = tmp_path / folder / "normalization.py"
    path.parent.mkdir()
    path.write_text("def scale(x, gain):\n    return x * gain\n")
    gain = fw.constant([1.0, 2.0])
    report = find_promotions(runpy.run_path(str(path))["scale"], fw.cast(gain, "bfloat16"), gain)
    found = [(p.filename, p.lineno, p.before, p.after) for p in report.promotions]
    assert found == [(str(path), 2, "bfloat16", "float32")]
