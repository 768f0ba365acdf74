"""Installs the package outside the checkout, with one framework or none, and uses it there."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from functools import cache

import pytest

from tests.reader import environments
from tests.reader.built_site import EXAMPLES, ROOT, claims_of

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DOCTESTS = ["-m", "pytest", "--doctest-modules", "--pyargs", "edgewise"]
USES = {
    "jax": "import jax.numpy as jnp; x = jnp.ones(2); fn = jnp.sin",
    "torch": "import torch; x = torch.ones(2, requires_grad=True); fn = torch.sin",
}


def run(*command, cwd, succeeds=True):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "PYTEST"))}
    environment["MPLBACKEND"] = "agg"
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result.stdout if succeeds else result.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    (folder / "pins.txt").write_text("\n".join(PROJECT["dependency-groups"]["cpu"]))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def sources(folder):
    """A wheel, and a repository with the files as they are now, committed or not."""
    clone = folder / "clone"
    generated = shutil.ignore_patterns(".*", "__pycache__", "_build", "gallery", "wheels")
    shutil.copytree(ROOT, clone, ignore=generated)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *command, cwd=clone)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", clone, cwd=folder)
    # The pip that comes with Python 3.11 refuses a git URL with no host.
    return {"wheel": next(folder.glob("*.whl")).as_uri(), "git": f"git+file://localhost{clone}"}


@pytest.fixture(scope="module")
def python_with(folder, sources):
    """An interpreter with the package and one extra. Each extra has one environment."""

    @cache
    def environment(extra):
        if not extra:
            # As a reader has it, with the pip that comes with Python.
            run(sys.executable, "-m", "venv", "bare", cwd=folder)
            return folder / "bare" / "bin" / "python"
        # Only what the extra declares, so that a requirement that it forgets is missing.
        declared = PROJECT["project"]["optional-dependencies"][extra]
        return environments.create(folder / f"with-{extra}", [*declared, "pytest", "matplotlib"])

    @cache
    def python_with(extra, source):
        pip = environment(extra), "-m", "pip"
        run(*pip, "uninstall", "--yes", "edgewise", cwd=folder)
        requirement = f"edgewise{f'[{extra}]' if extra else ''} @ {sources[source]}"
        run(*pip, "install", "--no-compile", "-c", "pins.txt", requirement, "pytest", cwd=folder)
        return environment(extra)

    return python_with


def test_the_wheel_is_typed_and_holds_only_the_library(sources, folder):
    names = zipfile.ZipFile(next(folder.glob("*.whl"))).namelist()
    assert "edgewise/py.typed" in names
    assert all(name.startswith("edgewise") for name in names)


@pytest.mark.sweep("source")
@pytest.mark.parametrize("source", ["git", "wheel"])
@pytest.mark.parametrize(("extra", "other"), [("jax", "torch"), ("torch", "jax")])
def test_one_framework_is_enough(python_with, extra, other, source, folder, tmp_path):
    python = python_with(extra, source)
    checks = "ew.check_grad, ew.find_nonfinite, ew.find_promotions"
    code = f"{USES[extra]}; import edgewise as ew; print([f(fn, x).ok for f in ({checks})])"
    assert run(python, "-c", code, cwd=tmp_path) == "[True, True, True]\n"
    assert f"recipes/{extra}.py ." in run(python, *DOCTESTS, cwd=tmp_path)
    # There the project's conftest.py applies, and must not need the other framework.
    assert f"recipes/{extra}.py ." in run(python, *DOCTESTS, "-krecipes", cwd=folder / "clone")
    for misuse in (f"import edgewise.recipes.{other}", f"ew.check_grad(abs, framework={other!r})"):
        message = run(
            python, "-c", f"import edgewise as ew; {misuse}", cwd=tmp_path, succeeds=False
        )
        assert message.endswith(f"install edgewise[{other}]\n")


@pytest.mark.parametrize("source", ["git", "wheel"])
def test_with_no_framework_the_message_names_the_extras(python_with, source, tmp_path):
    python = python_with("", source)
    assert "claims.py ." in run(python, *DOCTESTS, cwd=tmp_path)
    for name in ("check_grad", "find_nonfinite", "find_perturbation", "find_promotions"):
        code = f"import edgewise; edgewise.{name}(abs, 1.0)"
        message = run(python, "-c", code, cwd=tmp_path, succeeds=False)
        assert message.endswith("install edgewise[jax] or edgewise[torch]\n")


def sweep_of(name):
    """A sample for each framework, and for the scripts that say what else to install."""
    code = (ROOT / name.replace("gallery/", "docs/examples/")).with_suffix(".py").read_text()
    return pytest.mark.sweep("name", kind=("import jax" in code, "pip install" in code))


@pytest.mark.parametrize("name", [pytest.param(name, marks=sweep_of(name)) for name in EXAMPLES])
def test_a_downloaded_script_runs_with_only_its_framework(download, python_with, name):
    path = download(name, ".py")
    (framework,) = re.findall(r"^import (jax|torch)$", path.read_text(), re.MULTILINE)
    python = python_with(framework, "wheel")
    if told := re.search(r"``pip install ([\w ]+)``", path.read_text()):
        run(python, "-m", "pip", "install", "--no-compile", *told[1].split(), cwd=path.parent)
    output = run(python, path.name, cwd=path.parent)
    for claim in claims_of(name):
        # The site may have been built on another device, with other numbers.
        assert re.sub(r"\d+", "", claim["text"]) in re.sub(r"\d+", "", output)
