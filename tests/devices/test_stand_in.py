"""A run on the stand-in is never taken for one on a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

import edgewise as ew
from edgewise_site import provenance, records

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("stand_in")


@pytest.mark.parametrize("device", ["gpu", "cpu"])
def test_a_claim_for_a_device_is_not_run(device, capsys):
    ew.claim("It holds.", True, device=device)
    assert "[not run: needs a " in (shown := capsys.readouterr().out)
    assert "this ran on a stand-in for a GPU" in shown


def test_a_build_is_not_described_as_one_on_a_gpu_and_gets_no_record(tmp_path):
    run = provenance.describe(ROOT, "gpu") | {"claims": []}
    assert run["device"] == "stand-in"
    with pytest.raises(records.RecordError, match="gets no record"):
        records.save(run, tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_build_that_asks_for_a_record_is_refused_at_once(tmp_path):
    command = [sys.executable, "tools/build_site.py", "--device", "gpu", "--record", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "--record" in done.stderr, done.stdout) == (2, True, "")
    assert not any(tmp_path.iterdir())
