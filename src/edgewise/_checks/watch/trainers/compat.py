"""All that is used of a trainer's private API. It is tried on Lightning 2.6."""

from typing import Any


def lightning_pass(loop: Any, optimizer: Any, batch_idx: int, kwargs: Any) -> Any:
    """One batch of automatic optimization with no update: `training_step` and `backward`."""
    return loop._make_closure(kwargs, optimizer, batch_idx)()
