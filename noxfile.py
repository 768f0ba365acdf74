"""Each session installs what it needs and calls one plain command."""

import argparse
import shutil
import subprocess
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "virtualenv"
nox.options.reuse_existing_virtualenvs = True
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["lint", "tests", "docs"]

PROJECT = nox.project.load_toml("pyproject.toml")
# By file, since the tests of one file may share a build of a miniature site.
PARALLEL = ["--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"]
# nox queues a session only once, however many others notify it.
GPU_COMMANDS: list[list[str]] = []


def install(session: nox.Session, *groups: str) -> None:
    # Compiling all of PyTorch to bytecode takes longer than the rest of the install. So Python
    # must keep what it compiles on import, which many container images tell it not to.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    options = ["--no-compile", *["--upgrade"] * ("newest" in groups)]
    session.install(*options, *nox.project.dependency_groups(PROJECT, *groups), "-e", ".")


def run_on_device(session: nox.Session, group: str, *command: str) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    if parser.parse_known_args(session.posargs)[0].device == "gpu":
        require_gpu(session)
        GPU_COMMANDS.append([*command, *session.posargs])
        session.notify("gpu", [])
    else:
        install(session, "cpu", group)
        session.run("python", *command, *session.posargs)


def require_gpu(session: nox.Session) -> None:
    tool = shutil.which("nvidia-smi")
    listing = subprocess.run([tool, "-L"], capture_output=True, text=True).stdout if tool else ""
    if not listing.startswith("GPU "):
        session.error("--device gpu needs an NVIDIA GPU, and nvidia-smi lists none")


def verify_stack(session: nox.Session, *groups: str) -> None:
    install(session, *groups, "dev")
    session.run("python", "-m", "pytest", *PARALLEL)
    session.run("python", "tools/build_site.py", *session.posargs)


def try_real_stacks(session: nox.Session, *options: str) -> None:
    files = sorted(Path("tests/stacks").glob("test_*.py"))
    session.run("python", "-m", "pytest", *PARALLEL, *files, *options)


@nox.session
def docs(session: nox.Session) -> None:
    """Run every doctest, page and example, and write the site. Takes --help."""
    run_on_device(session, "docs", "tools/build_site.py")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests and doctests. Takes --device and pytest's arguments."""
    run_on_device(session, "dev", "-m", "pytest", *PARALLEL)


@nox.session
def stacks(session: nox.Session) -> None:
    """Try the diagnostics on transformers, Lightning, Flax, several ranks and more."""
    install(session, "cpu", "stacks", "transformers-4")
    try_real_stacks(session, *session.posargs)


@nox.session
def doctests(session: nox.Session) -> None:
    """Run only the doctests. Takes --device and pytest's arguments."""
    run_on_device(session, "docs", "-m", "pytest", "src", "README.md")


@nox.session
def pinned(session: nox.Session) -> None:
    """Run the tests, doctests and site on the pinned releases. Takes --record."""
    verify_stack(session, "cpu")


@nox.session(python="3.12")
def newest(session: nox.Session) -> None:
    """The same on the newest releases of JAX, optax and PyTorch, and then the real stacks."""
    verify_stack(session, "newest", "stacks")
    try_real_stacks(session)


@nox.session(python="3.12", name="gpu-host")
def gpu_host(session: nox.Session) -> None:
    """The same on a CPU, with the releases that the offline GPU host has."""
    verify_stack(session, "gpu-host")


@nox.session
def reader(session: nox.Session) -> None:
    """Browse the built site in Chromium, install the package, and run every download."""
    install(session, "cpu", "reader")
    files = sorted(Path("tests/reader").glob("test_*.py"))
    session.run("python", "-m", "pytest", *PARALLEL, *files, *session.posargs)


@nox.session
def mutants(session: nox.Session) -> None:
    """Plant five faults, each in a temporary copy, and show what catches them."""
    install(session, "cpu", "docs")
    session.run("python", "tools/mutants.py", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Run the benchmarks. Takes their names, --save and --check."""
    install(session, "cpu", "bench")
    session.run("python", "-m", "tests.benchmarks", *session.posargs)


@nox.session
def models(session: nox.Session) -> None:
    """Try the diagnostics on other people's models, and on the optax release that had a NaN."""
    install(session, "cpu", "models")
    session.install("optax==0.2.6")
    session.run("python", "-m", "pytest", "tests/models/test_real_models.py", *session.posargs)


@nox.session
def tensorflow(session: nox.Session) -> None:
    """Build the site with the atlas's TensorFlow and TensorFlow.js cells run. Needs npm."""
    install(session, "cpu", "docs", "tensorflow")
    folder = session.create_tmp()
    session.run("npm", "install", "--prefix", folder, "@tensorflow/tfjs@4", external=True)
    found = {"EDGEWISE_TENSORFLOW": "1", "NODE_PATH": str(Path(folder, "node_modules").resolve())}
    session.run("python", "tools/build_site.py", *session.posargs, env=found)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and mypy and import-linter on the source."""
    install(session, "cpu", "dev")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")


@nox.session(venv_backend="micromamba|mamba|conda")
def workflows(session: nox.Session) -> None:
    """Run actionlint on the GitHub workflows. Needs micromamba, mamba or conda."""
    session.conda_install("actionlint", "shellcheck", channel="conda-forge")
    session.run("actionlint")


@nox.session
def gpu(session: nox.Session) -> None:
    """The environment with CUDA builds, which --device gpu hands its command to."""
    require_gpu(session)
    install(session, "gpu", "dev")
    for command in GPU_COMMANDS or [session.posargs or ["tools/build_site.py", "--device", "gpu"]]:
        session.run("python", *command)
