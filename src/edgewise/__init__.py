"""Checks for the places where JAX and PyTorch silently compute the wrong thing.

Importing this package imports neither framework.
"""

from edgewise._backend import Unchecked
from edgewise._grad.check import check_grad
from edgewise._grad.report import CheckedArray, GradientError, GradientReport, Kink, Mismatch
from edgewise._location import Location
from edgewise.claims import ClaimError, claim, raises, warns
from edgewise.display import show_source, show_table

__all__ = [
    "CheckedArray",
    "ClaimError",
    "GradientError",
    "GradientReport",
    "Kink",
    "Location",
    "Mismatch",
    "Unchecked",
    "check_grad",
    "claim",
    "raises",
    "show_source",
    "show_table",
    "warns",
]
__version__ = "0.1.0"
