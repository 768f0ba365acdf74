"""The interface of `watch` and of its error, which is the same in both frameworks."""

import inspect
import pickle
import subprocess
import sys
import threading
from collections import deque

import pytest
import torch

from edgewise import NonfiniteError, NonfiniteReport, watch
from tests.checks.watch.runs import Run, batches, caught


def test_a_watched_method_is_a_method_with_the_signature_and_the_results_of_the_step():
    class Trainer:
        @watch
        def step(self, x, *, power=0.5):
            """A power."""
            self.result = x**power
            return self.result

    trainer = Trainer()
    assert trainer.step(torch.ones(1)) is trainer.result
    assert str(inspect.signature(trainer.step)) == "(x, *, power=0.5)"
    assert trainer.step.__doc__ == "A power."
    error = caught(trainer.step, -torch.ones(1), power=0.25)
    assert (error.step, error.arguments[0], error.keywords) == (1, trainer, {"power": 0.25})
    assert trainer.result == 1


def test_the_error_has_the_step_and_the_line_and_can_be_pickled():
    error = caught(watch(Run().step), *batches(1, bad=[0])[0])
    assert isinstance(error, FloatingPointError)
    assert isinstance(error.report, NonfiniteReport)
    assert error.__context__ is None
    assert str(error).startswith(f"Step 0 produced a NaN or an infinity.\n\n{error.report}\n\n")
    copy = pickle.loads(pickle.dumps(error))
    assert type(copy) is NonfiniteError
    assert (str(copy), copy.step, copy.report) == (str(error), 0, error.report)
    assert copy.arguments[1].equal(error.arguments[1])


@pytest.mark.parametrize("raised", [KeyError("mine"), KeyboardInterrupt()])
def test_an_exception_of_the_step_comes_through_and_leaves_no_hook(raised):
    def step(x):
        raise raised

    engine = torch.autograd._engine_run_backward
    with pytest.raises(type(raised)) as found:
        watch(step)(torch.ones(1))
    assert found.value is raised
    assert torch.autograd._engine_run_backward is engine
    optimizers = sys.modules["torch.optim.optimizer"]
    assert not optimizers._global_optimizer_pre_hooks
    assert not optimizers._global_optimizer_post_hooks


def test_another_thread_is_not_stopped_and_what_it_does_is_not_undone():
    class Trainer:
        def __init__(self):
            self.run, self.prefetched = Run(), deque()

        def step(self, x, y):
            ready.set(), done.wait(60)
            self.run.step(x, y)

    def elsewhere():
        ready.wait(60)
        other.step(*bad_batch)
        trainer.prefetched.append("batch")
        done.set()

    ready, done, trainer, other = threading.Event(), threading.Event(), Trainer(), Run()
    (bad_batch,) = batches(1, bad=[0])
    thread = threading.Thread(target=elsewhere)
    thread.start()
    caught(watch(trainer.step), *batches(1, bad=[0])[0])
    thread.join()
    assert list(trainer.prefetched) == ["batch"]
    assert other.model[0].weight.isnan().any()


def test_a_step_with_nothing_to_test_gives_a_warning():
    step = watch(lambda x: None)
    for _ in range(9):
        step(torch.ones(1))
    with pytest.warns(UserWarning, match="nothing to test"):
        step(torch.ones(1))


def test_misuse_is_refused_at_once():
    with pytest.raises(TypeError, match=r"step must be a function, or a Trainer.* got int"):
        watch(3)
    with pytest.raises(TypeError, match="got the class Run"):
        watch(Run)
    with pytest.raises(TypeError, match="not a model: got Sequential"):
        watch(Run().model)
    with pytest.raises(ValueError, match="framework must be"):
        watch(print, framework="numpy")
    with pytest.raises(TypeError, match="pass framework="):
        watch(lambda x: x)(1.0)


def test_watch_imports_no_framework_and_no_trainer(pytestconfig):
    code = (
        "import sys, edgewise; edgewise.watch(print);"
        "assert not {'torch', 'jax', 'transformers', 'lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath / "src", check=True)
