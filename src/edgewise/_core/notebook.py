"""Sends what a page shows to the notebook, the terminal or the site build."""

import html
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

# Where a notebook keeps a claim's record, in the metadata of its output.
CLAIM_KEY = "edgewise_claim"


class Output(NamedTuple):
    # Keyed by MIME type, as in Jupyter. It always has "text/plain".
    data: dict[str, str]
    claim: dict[str, Any] | None


_receivers: list[Callable[[Output], None]] = []


def show(data: dict[str, str], claim: dict[str, Any] | None = None) -> None:
    ipython = sys.modules.get("IPython")
    if _receivers:
        _receivers[-1](Output(data, claim))
    elif ipython is not None and ipython.get_ipython() is not None:
        ipython.display.display(data, metadata={CLAIM_KEY: claim} if claim else {}, raw=True)
    else:
        print(data["text/plain"])


@contextmanager
def redirected(receiver: Callable[[Output], None]) -> Iterator[None]:
    """Hand everything shown inside the block to `receiver` instead."""
    _receivers.append(receiver)
    try:
        yield
    finally:
        _receivers.pop()


def inline_html(text: str) -> str:
    """Escape `text`. Backticks around code are the only markup."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))
