"""Checks for the places where JAX and PyTorch silently compute the wrong thing.

Importing this package imports neither framework.
"""

from edgewise.claims import ClaimError, claim, raises, warns
from edgewise.display import show_source, show_table

__all__ = ["ClaimError", "claim", "raises", "show_source", "show_table", "warns"]
__version__ = "0.1.0"
