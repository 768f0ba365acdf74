"""What find_divergence needs of a framework. `in_jax` and `in_torch` provide it."""

from typing import Protocol

from edgewise._core.location import Site
from edgewise._core.outputs import Outputs


class Spans(Protocol):
    """A call that has compiled code, with a choice of how much of that is compiled."""

    # Each operation in compiled code that a run has met so far, in order.
    sites: list[Site]

    def run(self, span: range) -> Outputs:
        """With only the operations at these positions compiled, within `journal.undoing`."""
