"""Makes a link of each public name that a docstring has in backticks."""

import re

from sphinx.application import Sphinx

import edgewise

_PUBLIC_NAME = re.compile(rf"(?<![`:])`({'|'.join(edgewise.__all__)})`(?!`)")


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", _link_names)


def _link_names(
    app: Sphinx, kind: str, name: str, item: object, _: object, lines: list[str]
) -> None:
    lines[:] = [_PUBLIC_NAME.sub(r":py:obj:`~edgewise.\1`", line) for line in lines]
