"""Progress bars and Orbax, whose writes a diagnostic does not undo.

transformers and Flax install these packages.
"""

import io

import jax.numpy as jnp
import pytest

from edgewise import find_nonfinite
from tests.core.diagnostics import assert_ok, each_diagnostic


@each_diagnostic
def test_a_progress_bar_keeps_its_count_and_is_not_mentioned(diagnose, monkeypatch):
    tqdm = pytest.importorskip("tqdm").tqdm
    # Its monitor thread would outlive the test.
    monkeypatch.setattr(tqdm, "monitor_interval", 0)

    def step(x):
        bar.update()
        return 2 * x

    with tqdm(file=io.StringIO()) as bar:
        report = diagnose(step, jnp.ones(4))
    assert_ok(report)
    assert (bar.n > 0, report.notes) == (True, ())


def test_what_orbax_writes_is_left_behind_and_a_note_says_so(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")

    def step(x):
        checkpointer.save(tmp_path / "last", {"x": x})
        checkpointer.wait_until_finished()
        return 2 * x

    with orbax.StandardCheckpointer() as checkpointer:
        report = find_nonfinite(step, jnp.ones(4))
    assert any(path.is_file() for path in tmp_path.rglob("*"))
    assert any(str(tmp_path) in note and "could not undo" in note for note in report.notes)
