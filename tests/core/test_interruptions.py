"""A diagnostic does no harm among exceptions, signals, threads, debuggers and profilers."""

import cProfile
import io
import itertools
import pdb
import pstats
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from edgewise import find_nonfinite, find_promotions
from tests.core.diagnostics import EAGER, assert_ok, each_diagnostic, each_eager_diagnostic
from tests.core.snapshots import assert_harmless, assert_same, global_state, snapshot
from tests.frameworks import Jax, check
from tests.processes import isolated


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(3, 3, False), nn.BatchNorm1d(3), nn.Linear(3, 1))
        self.optimizer, self.losses = torch.optim.Adam(self.model.parameters()), []

    def step(self, x):
        loss = self.model(x).square().mean()
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())
        return loss


def training():
    trainer, x = Trainer(), torch.randn(8, 3)
    trainer.step(x)
    return trainer.step, [x], trainer


@each_eager_diagnostic
@pytest.mark.parametrize("kind", [LookupError, KeyboardInterrupt, SystemExit])
def test_an_exception_midway_comes_through_and_the_step_is_undone(kind, diagnose):
    error = kind("midway")

    def diagnose_failing(step, x):
        def failing(x):
            step(x + torch.rand(()))
            raise error

        with pytest.raises(kind) as caught:
            diagnose(failing, x)
        return caught.value

    assert assert_harmless(training, diagnose_failing) is error


@each_diagnostic
def test_an_exception_midway_through_a_jax_step_leaves_no_tracer_behind(diagnose):
    state = {"params": Jax().array([1.0, 2.0]), "steps": 0}
    before = snapshot(state)

    def step(x):
        state["params"] += x
        state["steps"] += 1
        raise LookupError("midway")

    with pytest.raises(LookupError, match="midway"):
        diagnose(step, state["params"] * 2)
    assert_same(before, snapshot(state))


def test_ctrl_c_in_a_later_run_of_check_grad_is_undone_too():
    def diagnose(step, x):
        runs = itertools.count(1)

        def interrupted(x):
            try:
                return step(x)
            finally:
                if next(runs) == 4:
                    raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            check(interrupted, x)

    assert_harmless(training, diagnose)


def seconds_until_ctrl_c(run, delay):
    """A delay of zero sends no signal."""
    start = time.perf_counter()
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            run()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    # PyTorch turns some interrupts into errors of its own.
    except (KeyboardInterrupt, RuntimeError):
        if not delay:
            raise
    return time.perf_counter() - start


@isolated()
def test_ctrl_c_at_any_moment_leaves_everything_as_it_was():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))

    def interrupt(name, delay):
        step, (x,), trainer = training()
        before = snapshot([trainer, global_state()])
        seconds = seconds_until_ctrl_c(lambda: EAGER[name](step, x), delay)
        assert_same(before, snapshot([trainer, global_state()]), f"{delay:.5f} s into {name}")
        assert (sys.getprofile(), sys.gettrace()) == (None, None)
        return seconds

    for name, moments in {"find_promotions": 120, "find_nonfinite": 120, "check_grad": 20}.items():
        # The first call also imports.
        seconds = min(interrupt(name, 0) for _ in range(2))
        for delay in np.linspace(1e-5, seconds, moments):
            interrupt(name, delay)
        assert_ok(assert_harmless(training, EAGER[name]))


@each_eager_diagnostic
def test_what_another_thread_does_meanwhile_is_kept(diagnose):
    class Prefetching(Trainer):
        def step(self, x):
            is_running.set()
            thread.join()
            return super().step(x)

    def prefetch():
        is_running.wait(60)
        trainer.prefetched.append("a batch")

    trainer, is_running = Prefetching(), threading.Event()
    trainer.prefetched, thread = [], threading.Thread(target=prefetch)
    thread.start()
    diagnose(trainer.step, torch.randn(8, 3))
    assert (trainer.prefetched, trainer.losses) == (["a batch"], [])


@each_eager_diagnostic
def test_a_diagnostic_may_be_called_off_the_main_thread(diagnose):
    def in_a_thread(*call):
        # The default device belongs to a thread.
        with ThreadPoolExecutor(1, "", torch.set_default_device, [call[1].device]) as pool:
            return pool.submit(diagnose, *call).result()

    assert_ok(assert_harmless(training, in_a_thread))


@isolated()
def test_torch_compile_still_compiles_after_two_diagnostics_overlap():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(1) or graph)
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def diagnose(began, awaited):
        def fn(x):
            began.set()
            # This times out if a lock serializes the diagnostics, which is correct too.
            awaited.wait(1)
            return x.sin()

        return find_promotions(fn, torch.ones(2))

    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(lambda: first_began.wait(60) and diagnose(second_began, first_ended))
        assert_ok(diagnose(first_began, second_began))
        first_ended.set()
        assert_ok(second.result())
    compiled(torch.ones(2))
    assert graphs == [1]


@each_eager_diagnostic
def test_a_diagnostic_may_be_called_at_a_pdb_prompt(diagnose):
    def at_a_prompt(step, x):
        def paused(diagnose, step, x, reports):
            marker = "stepped"
            return marker

        commands = "!reports.append(diagnose(step, x))\nnext\np marker * 2\ncontinue\n"
        reports, output, tracer = [], io.StringIO(), sys.gettrace()
        debugger = pdb.Pdb(stdin=io.StringIO(commands), stdout=output, nosigint=True, readrc=False)
        try:
            debugger.runcall(paused, diagnose, step, x, reports)
        finally:
            sys.settrace(tracer)
        assert reports, output.getvalue()
        assert "steppedstepped" in output.getvalue()
        return reports[0]

    assert_ok(assert_harmless(training, at_a_prompt))


@each_eager_diagnostic
def test_a_diagnostic_may_be_called_under_cprofile_which_keeps_profiling(diagnose):
    def afterwards():
        pass

    def profiled(step, x):
        with cProfile.Profile() as profile:
            report = diagnose(step, x)
            afterwards()
        assert "afterwards" in pstats.Stats(profile).get_stats_profile().func_profiles
        return report

    assert_ok(assert_harmless(training, profiled))


@pytest.mark.parametrize("kind", ["profile", "trace"])
def test_a_hook_that_was_installed_before_is_there_afterwards(kind):
    get, install = getattr(sys, f"get{kind}"), getattr(sys, f"set{kind}")

    def hook(frame, event, argument):
        pass

    def hooked(step, x):
        previous = get()
        install(hook)
        try:
            return find_nonfinite(step, x), get()
        finally:
            install(previous)

    report, installed = assert_harmless(training, hooked)
    assert_ok(report)
    assert installed is hook
