"""``python -m edgewise``. Each process takes seconds to import a framework, so few do."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import edgewise
from edgewise._checks.training.command import main

TRAINING = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(8):
    if "clears" in sys.argv:
        optimizer.zero_grad()
    loss = model(torch.randn(8, 4)).square().mean()
    loss.backward()
    optimizer.step()  # <b>here</b>
    print(step, loss.item())
    print("step", step, file=sys.stderr)
"""
IDENTITY = """
import atexit, sys, sibling, __main__
print(sys.argv, __name__, __file__, sys.path[0], __spec__ and __spec__.name, __package__)
print(__main__.__dict__ is globals(), "torch" in sys.modules, "jax" in sys.modules)
print(sorted(globals()))
atexit.register(lambda: print(sibling.__name__))
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments):
        source = str(Path(edgewise.__file__).parents[1])
        paths = os.pathsep.join(filter(None, [source, os.environ.get("PYTHONPATH")]))
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": paths}, "text": True}
        return subprocess.run([sys.executable, *arguments], capture_output=True, **options)

    return run


@pytest.mark.parametrize("target", [["work/train.py"], ["-m", "train"]], ids=["file", "module"])
def test_a_script_sees_what_it_sees_under_python(python, tmp_path, target):
    for folder in (tmp_path, tmp_path / "work"):
        folder.mkdir(exist_ok=True)
        (folder / "train.py").write_text(IDENTITY)
        (folder / "sibling.py").touch()
    arguments = [*target, "--steps", "x", "--", "-m", "--help"]
    plain, checked = python(*arguments), python("-m", "edgewise", *arguments)
    assert checked.stdout == plain.stdout != ""
    assert (plain.returncode, checked.returncode) == (0, 2)
    assert "No training was seen" in checked.stderr


@pytest.mark.parametrize(
    "script",
    [
        "def f():\n    raise KeyError(1)\nf()",
        "exit(7)",
        "exit('no data')",
        "def f(:",
        "x = 'é' + 1",
    ],
)
def test_a_script_fails_as_it_does_under_python(python, tmp_path, script):
    (tmp_path / "train.py").write_text(script, "utf-8")
    plain, checked = python("train.py"), python("-m", "edgewise", "train.py")
    assert checked.returncode == plain.returncode != 0
    assert checked.stderr.startswith(f"{plain.stderr}\nedgewise: No training")


def test_a_finding_is_printed_at_once_and_reported_after_ctrl_c(python, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "train.py").write_text(
        f"{TRAINING}import os; os.chdir('logs'); raise KeyboardInterrupt"
    )
    done = python("-m", "edgewise", "--json", "a.json", "--html", "a.html", "train.py")
    assert done.returncode == 130
    assert done.stderr.index("Stale gradients") < done.stderr.index("step 1")
    assert done.stderr.index("KeyboardInterrupt") < done.stderr.index("1 bug found")
    report = json.loads((tmp_path / "a.json").read_text())
    (finding,) = report["findings"]
    assert (report["ok"], finding["lineno"], finding["callers"]) == (False, 11, [])
    assert "&lt;b&gt;here" in (tmp_path / "a.html").read_text()


def test_a_healthy_script_prints_the_same_and_ends_with_zero(python, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    plain, checked = python("train.py", "clears"), python("-m", "edgewise", "train.py", "clears")
    assert (checked.returncode, checked.stdout) == (0, plain.stdout)


@pytest.mark.parametrize(("ignored", "status"), [("clipping", 1), ("stale-gradients", 0)])
def test_steps_limits_the_number_of_updates(python, tmp_path, ignored, status):
    (tmp_path / "train.py").write_text(TRAINING)
    done = python("-m", "edgewise", "--steps", "6", "--ignore", ignored, "train.py")
    assert (done.returncode, len(done.stdout.splitlines())) == (status, 5)


def test_steps_counts_jitted_steps_after_the_close_look_too(python, tmp_path):
    (tmp_path / "train.py").write_text(
        "import jax\n"
        "step = jax.jit(lambda w: w - 0.1 * jax.grad(lambda w: (w**2).sum())(w))\n"
        "w = jax.numpy.ones(3)\n"
        "for _ in range(20):\n"
        "    print(w := step(w))\n"
    )
    done = python("-m", "edgewise", "--steps", "9", "train.py")
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name the script"),
        ("missing.py", "there is no file 'missing.py'"),
        (".", "there is no file"),
        ("train.ipynb", "cannot run a notebook"),
        ("-m missing.train", "there is no module named 'missing.train'"),
        ("--steps 0 train.py", "--steps must be 1 or more"),
        ("--steps many train.py", "invalid int value"),
        ("--step 3 train.py", "unrecognized arguments"),
        ("--ignore stale train.py", "cannot ignore 'stale': the kinds of bug are stale gradients"),
        ("--json missing/a.json train.py", "is in a folder that does not exist"),
        ("--json train.py other.py", "which the report would replace"),
        ("--json a --html a train.py", "must be different files"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("raise AssertionError")
    with pytest.raises(SystemExit) as exited:
        main(arguments.split())
    assert exited.value.code == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
