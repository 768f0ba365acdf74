"""The sample that the `sweep` mark takes, on a miniature suite."""

import os
import re
import subprocess
import sys

import pytest

SUITE = """
import pytest

@pytest.mark.sweep("size", keep=2)
@pytest.mark.parametrize("size", range(30))
@pytest.mark.parametrize("case", [["a"], ["b"]], ids="".join)
def test_grid(case, size):
    pass

@pytest.mark.parametrize(
    "n", ["quick", *(pytest.param(n, marks=pytest.mark.sweep("n")) for n in range(5))]
)
def test_some(n):
    pass
"""


@pytest.fixture
def run(tmp_path):
    def run(*arguments, suite=SUITE):
        (tmp_path / "test_it.py").write_text(suite)
        command = [sys.executable, "-m", "pytest", "-ptests.sweeps", "-qq", "-rp", *arguments]
        environment = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        if result.returncode:
            return result.stdout + result.stderr
        return sorted(re.findall(r"^PASSED test_it.py::test_(\S+)", result.stdout, re.MULTILINE))

    return run


def test_each_other_value_keeps_its_share_and_the_seed_alone_chooses_it(run):
    sample = run()
    kinds = [re.sub(r"\d+", "N", name) for name in sample]
    assert kinds == [*["grid[a-N]"] * 2, *["grid[b-N]"] * 2, "some[N]", "some[quick]"]
    assert run("-pxdist.plugin", "--numprocesses=2") == sample
    other = run("--sweep-seed=1")
    assert len(other) == len(sample)
    assert other != sample


def test_the_whole_is_every_marked_test(run):
    assert len(run("-m", "sweep", "--whole-sweeps")) == 65


def test_the_sample_is_of_what_was_asked_for(run):
    assert run("-k", "17") == ["grid[a-17]", "grid[b-17]"]


@pytest.mark.parametrize("arguments", ['"sise"', "", '"size", keep=0'])
def test_a_mark_that_would_sample_nothing_or_keep_nothing_is_refused(run, arguments):
    assert "a sweep names some of" in run(suite=SUITE.replace('"size", keep=2', arguments))
