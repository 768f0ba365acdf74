"""Checks for the places where JAX and PyTorch silently compute the wrong thing.

Importing this package imports neither framework. A diagnostic, and with it NumPy, is loaded
when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from edgewise.claims import ClaimError, claim, raises, warns
from edgewise.display import show_source, show_table

if TYPE_CHECKING:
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

_LOADED_ON_USE = {
    "_backend": ["Unchecked"],
    "_grad.check": ["check_grad"],
    "_grad.report": ["CheckedArray", "GradientError", "GradientReport", "Kink", "Mismatch"],
    "_location": ["Location"],
    "_nonfinite.find": ["find_nonfinite"],
    "_nonfinite.report": ["NonfiniteReport", "Origin"],
    "_perturbation.find": ["find_perturbation"],
    "_perturbation.report": ["Difference", "PerturbationReport", "Statement"],
    "_promotions.find": ["find_promotions"],
    "_promotions.report": ["Promotion", "PromotionReport"],
}

# Hidden from type checkers, for which it would make every misspelt name exist.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _LOADED_ON_USE.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
