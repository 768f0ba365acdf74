"""What another thread does during a run is kept, and what the run does is still undone."""

import threading
from collections import deque
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from edgewise import find_nonfinite, watch
from tests.checks.watch.runs import caught
from tests.core.diagnostics import assert_ok, each_eager_diagnostic


@contextmanager
def meanwhile(work, *args):
    """Yields a function whose first call lets `work` run in a thread, and waits for it."""
    is_asked = threading.Event()

    def actor():
        is_asked.wait(60)
        work(*args)

    thread = threading.Thread(target=actor)
    thread.start()
    yield lambda: (is_asked.set(), thread.join())
    assert is_asked.is_set()


class Buffer:
    def __init__(self):
        self.rows, self.size, self.samples = np.zeros(4), 0, 0
        self.recent, self.counts = deque([1, 2, 3]), {"frames": 0, "updates": 0}
        self.losses = []

    def add(self, value):
        self.rows[self.size] = value
        self.size += 1
        self.recent.append(value)
        self.counts["frames"] += 1


def learner(buffer, let_actor_run):
    def step(x):
        buffer.recent.append(0)
        first = buffer.recent.popleft()
        let_actor_run()
        buffer.samples += 1
        buffer.counts["updates"] += 1
        buffer.losses.append(first)
        return x.log() * first * (buffer.rows[: buffer.size].sum() >= 0).item()

    return step


@each_eager_diagnostic
def test_an_actor_and_a_learner_that_share_a_buffer_each_keep_their_own(diagnose):
    buffer = Buffer()
    with meanwhile(buffer.add, 7) as let_actor_run:
        report = diagnose(learner(buffer, let_actor_run), torch.ones(2, requires_grad=True))
    assert (buffer.rows.tolist(), buffer.size, list(buffer.recent)) == (
        [7, 0, 0, 0],
        1,
        [1, 2, 3, 7],
    )
    assert (buffer.counts, buffer.samples, buffer.losses) == ({"frames": 1, "updates": 0}, 0, [])
    assert_ok(report)
    assert "Another thread writes to" in str(report)


def test_watch_keeps_the_actors_work_and_names_what_they_share():
    buffer = Buffer()
    with meanwhile(buffer.add, 7) as let_actor_run:
        error = caught(watch(learner(buffer, let_actor_run)), -torch.ones(2))
    assert (buffer.rows.tolist(), buffer.size, buffer.recent[-1]) == ([7, 0, 0, 0], 1, 7)
    assert (buffer.counts, buffer.samples, buffer.losses) == ({"frames": 1, "updates": 0}, 0, [])
    assert "buffer.recent" in " ".join(error.report.notes)
    assert "The step was undone, except" in str(error)


def test_a_thread_that_only_reads_changes_nothing():
    buffer, seen = Buffer(), []

    def monitor():
        seen.append((buffer.counts["updates"], buffer.rows.sum(), len(buffer.recent)))

    def step(x):
        buffer.add(5)
        let_monitor_run()
        return x.log()

    with meanwhile(monitor) as let_monitor_run:
        find_nonfinite(step, -torch.ones(2))
    assert (buffer.rows.any(), buffer.size, len(buffer.recent)) == (False, 0, 3)
    assert (buffer.counts["frames"], seen) == (0, [(0, 5, 4)])


@pytest.mark.parametrize("kind", [list, set, dict])
def test_both_may_add_to_one_container(kind):
    shared = kind()
    add = {
        list: lambda item: shared.append(item),
        set: lambda item: shared.add(item),
        dict: lambda item: shared.setdefault(item, 0),
    }[kind]

    def step(x):
        add(1)
        let_actor_run()
        add(3)
        return x.log()

    with meanwhile(add, 2) as let_actor_run:
        find_nonfinite(step, -torch.ones(2))
    assert list(shared) == [2]
