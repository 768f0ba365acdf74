"""Lets a page name the packages that it needs, and says so on one that was not run without them."""

import html
import os
import tomllib
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from docutils import nodes
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from sphinx.application import Sphinx

from edgewise_site.failure import PageError

GROUP = "docs"
SWITCH = "EDGEWISE_SKIP_MISSING"

# Why, for each page that this build leaves out.
not_run: dict[str, str] = {}


def setup(app: Sphinx) -> None:
    not_run.clear()
    app.connect("doctree-resolved", _say_why, priority=600)


def missing(app: Sphinx, declared: object) -> list[str]:
    """The packages for want of which a page is not run. An ordinary build refuses that."""
    if not (isinstance(declared, list) and all(isinstance(name, str) for name in declared)):
        raise PageError(1, f"`needs` must be a list of names of packages, got {declared!r}")
    for name in declared:
        # So `nox -s docs` installs it, and a misspelt name cannot switch a page off for good.
        if canonicalize_name(name) not in _installed_for_the_site(Path(app.confdir)):
            message = f"`needs` names {name!r}, which the {GROUP} group in pyproject.toml does not"
            raise PageError(1, message)
    lacking = [name for name in declared if not any(metadata.distributions(name=name))]
    if lacking and os.getenv(SWITCH) != "1":
        raise PageError(1, f"the page {reason(lacking)}. Install that, or set {SWITCH}=1")
    return lacking


def reason(lacking: Sequence[str]) -> str:
    return f"needs {' and '.join(lacking)}, which this build does not have"


def _installed_for_the_site(root: Path) -> set[str]:
    project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
    return set(_names(project["dependency-groups"], GROUP))


def _names(groups: dict[str, Any], group: str) -> Iterator[str]:
    for entry in groups[group]:
        if isinstance(entry, str):
            yield canonicalize_name(Requirement(entry).name)
        else:
            yield from _names(groups, entry["include-group"])


def _say_why(app: Sphinx, doctree: nodes.document, name: str) -> None:
    if name in not_run:
        text = (
            f"This page was not run. It {not_run[name]}. So its output is left out, "
            "and “…” stands for what a claim would have computed."
        )
        markup = f'<div class="admonition warning page-not-run"><p>{html.escape(text)}</p></div>'
        title = next(doctree.findall(nodes.title))
        title.parent.insert(title.parent.index(title) + 1, nodes.raw("", markup, format="html"))
