"""Whatever a step reaches, and however it edits that, a deep digest is the same afterwards.

Set EDGEWISE_GRAPHS to a whole number to try that many times as many seeds, with --whole-sweeps.
"""

import os
from contextlib import closing

import pytest
import torch

from edgewise import find_nonfinite, watch
from edgewise._core.undo.buffers import SavedArray
from edgewise._core.undo.files import Files
from edgewise._core.undo.following import FollowedState
from edgewise._core.undo.snapshot import Snapshot
from edgewise._core.undo.walk import Walk
from tests.checks.watch.runs import caught
from tests.core.diagnostics import EAGER
from tests.core.digests import digest
from tests.core.graphs import Program
from tests.core.snapshots import differences

SEEDS = 40 * int(os.environ.get("EDGEWISE_GRAPHS", "1"))


def random_program(seed, tmp_path, **options):
    (folder := tmp_path / str(seed) / "files").mkdir(parents=True)
    return closing(Program(seed, folder, **options))


def harm_done(seed, tmp_path, diagnose=find_nonfinite):
    """The places that differ after a diagnostic, and those that one plain call changes."""
    with random_program(seed, tmp_path) as program:
        before = digest(program.root, program.folder)
        # The NaN makes find_nonfinite run the step twice.
        x = torch.tensor([-1.0 if diagnose is find_nonfinite else 1.0], requires_grad=True)
        diagnose(program.step, x, *program.arguments)
        if harmed := differences(before, digest(program.root, program.folder)):
            return harmed, program.source
        program.step(x, *program.arguments)
        return [], differences(before, digest(program.root, program.folder))


@pytest.mark.sweep("first", keep=2)
@pytest.mark.parametrize("first", range(0, SEEDS, 10))
def test_a_diagnostic_leaves_the_digest_as_it_was(first, tmp_path):
    edited = 0
    for seed in range(first, first + 10):
        harmed, detail = harm_done(seed, tmp_path, [*EAGER.values()][seed % len(EAGER)])
        assert not harmed, f"seed {seed}:\n{detail}"
        edited += bool(detail)
    assert edited >= 7


@pytest.mark.sweep("first", keep=2)
@pytest.mark.parametrize("first", range(0, SEEDS, 10))
def test_watch_restores_each_place_or_names_what_it_could_not(first, tmp_path):
    whole = 0
    for seed in range(first, first + 10):
        with random_program(seed, tmp_path, with_files=seed % 4 == 0) as program:
            before = digest(program.root, program.folder)
            error = caught(watch(program.step), -torch.ones(1), *program.arguments)
            harmed = differences(before, digest(program.root, program.folder))
            # A folder is as after one plain call, and only named if the replay touches it again.
            harmed = [place for place in harmed if "/files/folder" not in place]
            if "The step was rolled back. " in str(error):
                assert not harmed, f"seed {seed}:\n{program.source}\n{error}"
                whole += 1
            else:
                assert error.report.notes or error.report.unchecked
    assert whole


def nothing(*args):
    return ()


BREAKS = {
    "attributes are not restored": (Snapshot, "restore_attributes", nothing),
    "a name leads nowhere": (Walk, "_named_attributes", nothing),
    "large data is skipped": (FollowedState, "admits", lambda *args: False),
    "arrays of objects are not opened": (SavedArray, "objects", lambda self: []),
    "torch.save is not seen": (Files, "meet_writer", nothing),
}


@pytest.mark.parametrize("name", BREAKS)
def test_the_oracle_notices_a_broken_walk(name, tmp_path, monkeypatch):
    monkeypatch.setattr(*BREAKS[name])

    def is_noticed(seed):
        try:
            return bool(harm_done(seed, tmp_path)[0])
        except (AttributeError, LookupError, OSError):
            # The second run failed on what the first left behind, so the digest was not compared.
            return False

    assert any(map(is_noticed, range(40)))
