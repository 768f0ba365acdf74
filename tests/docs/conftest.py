"""A miniature site with the real configuration, extension and library."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

ROOT = Path(__file__).parents[2]
KERNELSPEC = "kernelspec: {name: python3, language: python}"


def cell(code, options=""):
    return f"```{{code-cell}}\n{options}{code.strip()}\n```\n\n"


def tagged(tag, code):
    return cell(code, f":tags: [{tag}]\n\n")


def needing(packages):
    """The front matter of a guide that needs these packages."""
    return f"{KERNELSPEC}\nneeds: {packages}"


@dataclass
class Build:
    status: int
    log: str
    site: Path

    @property
    def runs(self):
        return json.loads((self.site / "verification.json").read_text())["runs"]

    @property
    def run(self):
        return self.runs[0]

    def claims_on(self, page):
        return [claim for claim in self.run["claims"] if claim["page"] == page]

    def page(self, name):
        return BeautifulSoup((self.site / f"{name}.html").read_bytes(), "html.parser")

    def error_at(self, name, line):
        """The message that the build gave for that line of that file."""
        assert self.status != 0
        assert not (self.site / "verification.json").exists()
        _, marker, rest = self.log.partition(f"/{name}:{line}: ERROR: ")
        assert marker, self.log
        return rest.partition(": ERROR: ")[0]


class MiniatureSite:
    def __init__(self, root):
        self.root = root
        # Bytecode is copied too, except for files that another worker is still writing.
        ignore = shutil.ignore_patterns("*.pyc.*")
        for folder in ["src", "tools", "docs/_ext", "docs/_static"]:
            shutil.copytree(ROOT / folder, root / folder, ignore=ignore)
        shutil.copy(ROOT / "conf.py", root)
        toctree = "```{toctree}\n:glob:\n\nguides/*\ngallery/index\n```"
        self.write("docs/index.md", f"# Site\n\n{toctree}\n")
        self.write("docs/guides/index.md", "# Guides\n")
        self.write("docs/examples/GALLERY_HEADER.rst", "Examples\n========\n")

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def guide(self, name, body, front_matter=KERNELSPEC):
        text = f"---\nfile_format: mystnb\n{front_matter}\n---\n\n# {name}\n\n{body}\n"
        self.write(f"docs/guides/{name}.md", text)

    def example(self, name, code):
        imports = "import matplotlib.pyplot as plt\nfrom edgewise import claim"
        imports += "\n# sphinx_gallery_alt_text = 'A line.'"
        text = f'"""\nTitle\n=====\n\nIntro.\n"""\n{imports}\n{textwrap.dedent(code)}\n'
        self.write(f"docs/examples/{name}.py", text)

    def configure(self, line):
        with (self.root / "conf.py").open("a") as conf:
            conf.write(f"{line}\n")

    def use_no_framework(self):
        """Saves seconds a build: it would import JAX and PyTorch only to restore their settings."""
        self.configure("import contextlib\nfrom edgewise_site import framework_state")
        self.configure("framework_state.restored = contextlib.nullcontext")

    def marked_line(self, name):
        lines = (self.root / name).read_text().splitlines()
        return next(number for number, line in enumerate(lines, 1) if "HERE" in line)

    def sphinx(self, *arguments, **environment):
        """Plain Sphinx with no -W and a kept environment: the checks must not need the script."""
        command = ["-m", "sphinx", "-c", ".", *arguments, "docs", "docs/_build/html"]
        return self._run(command, "html", environment)

    def only(self, name, *arguments, **environment):
        return self._run(["tools/build_site.py", "--only", name, *arguments], "only", environment)

    def whole(self, *arguments):
        """With the doctests of the README. The real site's build runs the library's."""
        for name in ("conftest.py", "pyproject.toml"):
            shutil.copy(ROOT / name, self.root)
        self.write("src/conftest.py", "collect_ignore = ['edgewise']")
        return self._run(["tools/build_site.py", *arguments], "html", {})

    def _run(self, command, folder, environment):
        # Under pytest, ipykernel would stop capturing what native code writes to stderr.
        inherited = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
        result = subprocess.run(
            [sys.executable, *command],
            cwd=self.root,
            env={**inherited, "NO_COLOR": "1", **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        return Build(result.returncode, result.stdout, self.root / "docs/_build" / folder)


@pytest.fixture
def site(tmp_path):
    return MiniatureSite(tmp_path)


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    """For one build that many tests read."""
    return MiniatureSite(tmp_path_factory.mktemp("site"))
