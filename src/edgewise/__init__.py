"""Checks for the places where JAX and PyTorch silently compute the wrong thing.

Importing this package imports neither framework.
"""

from edgewise._backend import Unchecked
from edgewise._grad.check import check_grad
from edgewise._grad.report import CheckedArray, GradientError, GradientReport, Kink, Mismatch
from edgewise._location import Location
from edgewise._nonfinite.find import find_nonfinite
from edgewise._nonfinite.report import NonfiniteReport, Origin
from edgewise._perturbation.find import find_perturbation
from edgewise._perturbation.report import Difference, PerturbationReport, Statement
from edgewise._promotions.find import find_promotions
from edgewise._promotions.report import Promotion, PromotionReport
from edgewise.claims import ClaimError, claim, raises, warns
from edgewise.display import show_source, show_table

__all__ = [
    "CheckedArray",
    "ClaimError",
    "Difference",
    "GradientError",
    "GradientReport",
    "Kink",
    "Location",
    "Mismatch",
    "NonfiniteReport",
    "Origin",
    "PerturbationReport",
    "Promotion",
    "PromotionReport",
    "Statement",
    "Unchecked",
    "check_grad",
    "claim",
    "find_nonfinite",
    "find_perturbation",
    "find_promotions",
    "raises",
    "show_source",
    "show_table",
    "warns",
]
__version__ = "0.1.0"
