"""Sentences that are shown only if their check passes.

These work the same in a script, in a notebook and in the site build.
"""

import html
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from edgewise._call_site import CallSite, call_site
from edgewise._core.notebook import inline_html, show
from edgewise._limits import limits

__all__ = ["ClaimError", "claim", "raises", "warns"]

_COLOR_CODE = re.compile(r"\x1b\[[\d;]*m")
_QUOTED_LINES = 4
_QUOTED_WIDTH = 400


class ClaimError(AssertionError):
    """A claim is false. The message gives the sentence, its location and the observed values."""


def claim(
    text: str,
    holds: object,
    *,
    device: str | None = None,
    feature: str | None = None,
    versions: str | Sequence[str] = (),
    environment: str | None = None,
    program: str | None = None,
) -> None:
    """Show the sentence `text` if `holds` is true, and raise `ClaimError` if it is not.

    Args:
        text: The sentence. Backticks mark code, and everything else is shown as written.
        holds: A single boolean from Python, NumPy, JAX or PyTorch. You can also pass a function
            that takes no arguments and returns one. It is called only if the conditions below are
            met.
        device: Check the claim only if the imported frameworks put new arrays on this device,
            ``"cpu"`` or ``"gpu"``.
        feature: Check it only if the CPU has this feature, ``"fma"``, ``"avx2"`` or ``"avx512"``.
        versions: Check it only if the installed packages meet this requirement, such as
            ``"torch<2.14"``, or all of several requirements.
        environment: Check it only if this environment variable is set. Use this for a check that
            needs software which most builds do not install.
        program: Check it only if this program, such as ``"g++"``, is on the path.

    >>> from edgewise import claim
    >>> total = 0.1 + 0.2
    >>> claim(f"0.1 + 0.2 is {total}.", total > 0.3)
    0.1 + 0.2 is 0.30000000000000004.

    If a condition is not met, the claim is not checked, and the output says why:

    >>> from edgewise import claim
    >>> claim("`np.float` exists.", lambda: False, versions="numpy<1.24")  # doctest: +ELLIPSIS
    `np.float` exists. [not run: needs numpy<1.24, and this is numpy ...]
    """
    if not isinstance(text, str) or not text.strip():
        raise TypeError(f"text must be the sentence to show, got {text!r}")
    site = call_site()
    check = site.argument(1, "holds")
    conditions = limits(device, feature, versions, environment, program)
    reason = "; ".join(f"needs {c.needed}, and {c.found}" for c in conditions if not c.met)
    if not reason and not _as_boolean(holds() if callable(holds) else holds):
        seen = [f"{name} = {value}" for name, value in site.values_in(check).items()]
        raise _false(text, site, check, seen)
    scope = " and ".join(condition.needed for condition in conditions)
    _Claim(text, site.lineno, site.source, check, scope, reason).show()


def raises(expected: type[Exception], match: str) -> AbstractContextManager[None]:
    """Claim that a block raises `expected`, with a message that contains the regex `match`.

    The first lines of the actual message are shown.

    >>> from edgewise import raises
    >>> with raises(ZeroDivisionError, "by zero"):
    ...     1 / 0
    This raises `ZeroDivisionError`:
    division by zero
    """
    return _raising(expected, match, call_site())


def warns(expected: type[Warning], match: str) -> AbstractContextManager[None]:
    """Claim that a block warns with `expected`, with a message that contains the regex `match`.

    Any other warnings from the block are issued as usual.

    >>> import warnings
    >>> from edgewise import warns
    >>> with warns(UserWarning, "last"):
    ...     warnings.warn("the last call")
    This warns with `UserWarning`:
    the last call
    """
    return _warning(expected, match, call_site())


@contextmanager
def _raising(expected: type[Exception], match: str, site: CallSite) -> Iterator[None]:
    text = f"This raises `{expected.__name__}`:"
    try:
        yield
    except ClaimError:
        raise
    except Exception as error:
        if not _matches(error, expected, match):
            raise _false(text, site, site.source, [repr(error)]) from error
        _show_quoting(text, site, error)
    else:
        raise _false(text, site, site.source, ["nothing was raised"])


@contextmanager
def _warning(expected: type[Warning], match: str, site: CallSite) -> Iterator[None]:
    text = f"This warns with `{expected.__name__}`:"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    matching = [w for w in caught if _matches(w.message, expected, match)]
    if not matching:
        raise _false(text, site, site.source, [repr(w.message) for w in caught] or ["no warning"])
    for other in caught:
        if other not in matching:
            warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
    _show_quoting(text, site, matching[0].message)


def _matches(event: object, expected: type[Exception], match: str) -> bool:
    return isinstance(event, expected) and re.search(match, str(event)) is not None


def _show_quoting(text: str, site: CallSite, event: object) -> None:
    whole = _COLOR_CODE.sub("", str(event)).strip()
    start = "\n".join(whole.splitlines()[:_QUOTED_LINES])[:_QUOTED_WIDTH]
    quote = start if start == whole else f"{start} …"
    _Claim(text, site.lineno, site.source, check=site.source, quote=quote).show()


def _as_boolean(value: Any) -> bool:
    # Truthiness would pass a tuple, a generator or a forgotten comparison.
    is_boolean_array = getattr(value, "shape", None) == () and "bool" in str(value.dtype)
    if not (isinstance(value, bool) or is_boolean_array):
        raise TypeError(f"holds must be one boolean (reduce an array with .all()), got {value!r}")
    return bool(value)


def _false(text: str, site: CallSite, check: str, seen: list[str]) -> ClaimError:
    lines = [f"false claim: {text}", f"  at: {site.location}"]
    if check:
        lines.append(f"  check: {check}")
    return ClaimError("\n".join(lines + [f"  seen: {item}" for item in seen]))


@dataclass(frozen=True)
class _Claim:
    text: str
    line: int
    call: str
    check: str = ""
    limits: str = ""
    reason: str = ""  # why it was not run
    quote: str = ""

    @property
    def status(self) -> str:
        return "not run" if self.reason else "held"

    def show(self) -> None:
        record = {**asdict(self), "status": self.status}
        show({"text/plain": self.as_text(), "text/html": self.as_html()}, record)

    def as_text(self) -> str:
        note = f" [not run: {self.reason}]" if self.reason else ""
        return f"{self.text}{note}\n{self.quote}".strip()

    def as_html(self) -> str:
        label = f"checked with {self.limits}" if self.limits else "checked"
        label = f"not run: {self.reason}" if self.reason else label
        summary = f"<summary>{html.escape(label)}</summary>"
        parts = [
            f"<p>{inline_html(self.text)}</p>",
            f"<details>{summary}<pre>{html.escape(self.check)}</pre></details>",
        ]
        if self.quote:
            parts.append(f"<samp>{html.escape(self.quote)}</samp>")
        return f'<div class="claim claim-{self.status.replace(" ", "-")}">{" ".join(parts)}</div>'
