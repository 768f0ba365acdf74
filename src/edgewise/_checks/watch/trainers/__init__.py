"""What `watch` needs to know of each trainer. Neither is imported unless it is given one."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

# The adapter for the `Trainer` of each package.
_ADAPTERS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
}


def adapter_for(item: object) -> Callable[[Any], None] | None:
    """The function that hooks into `item`, if that is a trainer."""
    for package, adapter in _ADAPTERS.items():
        if package in sys.modules and isinstance(item, sys.modules[package].Trainer):
            attach: Callable[[Any], None] = import_module(f"{__name__}.{adapter}").attach
            return attach
    return None
