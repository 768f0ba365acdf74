"""tools/offline_build.py, on a miniature project whose tests and pages go wrong in every way."""

import os
import subprocess
import sys
import time
import zipfile

import pytest

from tests.docs.conftest import cell, needing

CONFTEST = "def pytest_addoption(parser):\n    parser.addoption('--device')\n"
PASSING = "import carried\n\ndef test_it():\n    assert carried.VALUE == 1\n"
HANGING = """
import pytest, threading

def test_early():
    raise LookupError("before the hang")

@pytest.mark.parametrize("n", range(200))
def test_hang(n):
    threading.Event().wait()
"""


@pytest.fixture
def project(site):
    site.write("conftest.py", CONFTEST)
    site.write("pytest.ini", "[pytest]\naddopts = --import-mode=importlib\n")
    for folder in ("checks", "core", "added_later"):
        site.write(f"tests/{folder}/test_fine.py", PASSING)
    site.write(".gitignore", "/wheels/\n/ignored\n")
    (site.root / "wheels").mkdir()
    with zipfile.ZipFile(site.root / "wheels/carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "VALUE = 1\n")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: carried\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"carried-1.dist-info/{name}", text)
    return site


def start(project, *arguments):
    command = ["tools/offline_build.py", "wheels", "--device", "cpu", "--out", "out", *arguments]
    return subprocess.Popen(
        [sys.executable, *command],
        cwd=project.root,
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    output, _ = process.communicate(timeout=900)
    return process.returncode, output


def log_of(project, part):
    path = project.root / "out" / f"{part}.log"
    return path.read_text() if path.exists() else ""


def claiming(code):
    return cell(f"from edgewise import claim\nn = 1\n{code}")


def test_with_no_flag_every_part_runs_and_each_test_once(project):
    project.guide("guide", claiming("claim('One.', n == 1)"))
    project.write("pyproject.toml", "[dependency-groups]\ndocs = ['not-on-this-host']\n")
    unrun = claiming("import not_on_this_host\nclaim('Two.', n == 2)")
    project.guide("unrun", unrun, needing("[not-on-this-host]"))
    project.write("README.md", ">>> 1 + 1\n2\n")
    project.write("pytest.ini", "[pytest]\naddopts = --import-mode=importlib --doctest-glob=*.md\n")
    status, output = finish(start(project))
    assert status == 0, output
    assert output.count("\n1 passed in ") == 3
    assert "Claims that held: 1. Not run: 1." in log_of(project, "site")
    names = {path.name for path in (project.root / "out").iterdir() if path.suffix != ".json"}
    assert names == {"site.zip", "site.log", "checks.log", "core.log", "rest.log"}
    assert len(list(project.root.glob("out/cpu-*.json"))) == 1


def test_every_failure_is_in_the_log_and_the_summary_stays_short(project):
    many = "import pytest\n\n@pytest.mark.parametrize('n', range(150))\ndef test_many(n):\n"
    project.write("tests/checks/test_distinct.py", f"{many}    raise ValueError(f'{{n}} ' * 99)\n")
    project.write("tests/core/test_crash.py", "import os\n\ndef test_it():\n    os._exit(1)\n")
    project.write("tests/core/test_import.py", "import not_on_this_host\n")
    status, output = finish(start(project, "--part", "checks", "--part", "core"))
    assert (status, len(output) < 12_000) == (1, True), output
    assert log_of(project, "checks").count("\nFAILED tests/checks/test_distinct.py::") == 150
    for words in (
        "- ValueError: ",
        "and 138 more, in the log",
        "FAILED tests/core/test_crash.py::test_it",
        "ERROR tests/core/test_import.py",
        "1 failed, 1 passed, ",
    ):
        assert words in output
    assert not log_of(project, "rest")


def test_a_run_that_is_stopped_says_what_failed(project):
    project.write("tests/core/test_hanging.py", HANGING)
    process = start(project, "--part", "core")
    while "F" not in log_of(project, "core") and process.poll() is None:
        time.sleep(0.1)
    process.terminate()
    status, output = finish(process)
    assert (status, "core: INTERRUPTED" in output) == (1, True), output
    assert "LookupError: before the hang" in output


def test_a_part_that_hangs_ends_at_its_deadline(project):
    project.write("tests/core/test_hanging.py", "import threading\nthreading.Event().wait()\n")
    status, output = finish(start(project, "--part", "core", "--deadline", "2"))
    assert (status, "core: OUT OF TIME" in output) == (1, True), output


def test_a_site_that_is_stopped_says_what_failed(project):
    started = project.root / "read-the-first"
    mark = f"lambda app, name, _: name == 'guides/b' and Path({str(started)!r}).touch()"
    project.configure(f"def setup(app): app.connect('source-read', {mark})")
    project.write("README.md", ">>> 1 + 1\n3\n")
    project.write("pytest.ini", "[pytest]\naddopts = --import-mode=importlib --doctest-glob=*.md\n")
    project.use_no_framework()
    project.example("plot_false", "n = 1\nclaim('In an example.', n == 2)")
    project.guide("a", claiming("claim('In a guide.', n == 2)"))
    project.guide("b", claiming("import time\ntime.sleep(100)\nclaim('Never.', n == 1)"))
    process = start(project, "--part", "site")
    while not started.exists() and process.poll() is None:
        time.sleep(0.1)
    process.terminate()
    status, output = finish(process)
    assert (status, "site: INTERRUPTED" in output) == (1, True), output
    for words in ("FAILED README.md", "In an example.", "In a guide.", "No record was saved"):
        assert words in output


def test_a_failure_outside_every_test_is_shown(project):
    project.write("conftest.py", "raise ImportError('no framework here')\n")
    status, output = finish(start(project, "--part", "rest"))
    assert (status, "no framework here" in output) == (1, True), output


def test_the_size_counts_the_wheels_and_what_git_does_not_ignore(project):
    def grow(name, mebibytes):
        with (project.root / name).open("wb") as file:
            file.truncate(mebibytes * 2**20)

    subprocess.run(["git", "init", "--quiet"], cwd=project.root, check=True)
    grow("ignored", 100)
    grow("wheels/large.whl", 40)
    status, output = finish(start(project, "--check-size"))
    assert (status, output.endswith("of 64 allowed.\n")) == (0, True), output
    grow("data.bin", 25)
    status, output = finish(start(project, "--check-size"))
    assert (status, "25.0 MiB" in output) == (1, True), output
    assert not (project.root / "out").exists()
