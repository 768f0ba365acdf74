"""Checks for the places where JAX and PyTorch silently compute the wrong thing.

Importing this package imports neither framework. A diagnostic, and with it NumPy, is loaded
when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from edgewise.claims import ClaimError, claim, raises, warns
from edgewise.display import show_source, show_table

if TYPE_CHECKING:
    from edgewise._checks.divergence.find import find_divergence
    from edgewise._checks.divergence.findings import Gap, LogitGap, ModuleGap, Suspect, Tolerance
    from edgewise._checks.divergence.report import DivergenceReport
    from edgewise._checks.divergence.trace.save import save_trace
    from edgewise._checks.grad.check import check_grad
    from edgewise._checks.grad.report import (
        CheckedArray,
        GradientError,
        GradientReport,
        Kink,
        Mismatch,
        RuleMismatch,
    )
    from edgewise._checks.nonfinite.find import find_nonfinite
    from edgewise._checks.nonfinite.report import NonfiniteReport, Origin
    from edgewise._checks.perturbation.find import find_perturbation
    from edgewise._checks.perturbation.report import Difference, PerturbationReport, Statement
    from edgewise._checks.precision.find import find_precision_loss
    from edgewise._checks.precision.report import Culprit, Deviation, LineError, PrecisionReport
    from edgewise._checks.promotions.find import find_promotions
    from edgewise._checks.promotions.report import Promotion, PromotionReport
    from edgewise._checks.training.check import TrainingCheck, check_training
    from edgewise._checks.training.report import Finding, TrainingReport
    from edgewise._checks.watch.error import NonfiniteError
    from edgewise._checks.watch.watch import watch
    from edgewise._core.location import Location
    from edgewise._core.report import Report, ReportError, Unchecked

__all__ = [
    "CheckedArray",
    "ClaimError",
    "Culprit",
    "Deviation",
    "Difference",
    "DivergenceReport",
    "Finding",
    "Gap",
    "GradientError",
    "GradientReport",
    "Kink",
    "LineError",
    "Location",
    "LogitGap",
    "Mismatch",
    "ModuleGap",
    "NonfiniteError",
    "NonfiniteReport",
    "Origin",
    "PerturbationReport",
    "PrecisionReport",
    "Promotion",
    "PromotionReport",
    "Report",
    "ReportError",
    "RuleMismatch",
    "Statement",
    "Suspect",
    "Tolerance",
    "TrainingCheck",
    "TrainingReport",
    "Unchecked",
    "check_grad",
    "check_training",
    "claim",
    "find_divergence",
    "find_nonfinite",
    "find_perturbation",
    "find_precision_loss",
    "find_promotions",
    "raises",
    "save_trace",
    "show_source",
    "show_table",
    "warns",
    "watch",
]
__version__ = "0.1.0"

_LOADED_ON_USE = {
    "_core.report": ["Report", "ReportError", "Unchecked"],
    "_checks.divergence.find": ["find_divergence"],
    "_checks.divergence.findings": ["Gap", "LogitGap", "ModuleGap", "Suspect", "Tolerance"],
    "_checks.divergence.report": ["DivergenceReport"],
    "_checks.divergence.trace.save": ["save_trace"],
    "_checks.grad.check": ["check_grad"],
    "_checks.grad.report": [
        "CheckedArray",
        "GradientError",
        "GradientReport",
        "Kink",
        "Mismatch",
        "RuleMismatch",
    ],
    "_core.location": ["Location"],
    "_checks.nonfinite.find": ["find_nonfinite"],
    "_checks.nonfinite.report": ["NonfiniteReport", "Origin"],
    "_checks.perturbation.find": ["find_perturbation"],
    "_checks.perturbation.report": ["Difference", "PerturbationReport", "Statement"],
    "_checks.precision.find": ["find_precision_loss"],
    "_checks.precision.report": ["Culprit", "Deviation", "LineError", "PrecisionReport"],
    "_checks.promotions.find": ["find_promotions"],
    "_checks.promotions.report": ["Promotion", "PromotionReport"],
    "_checks.training.check": ["TrainingCheck", "check_training"],
    "_checks.training.report": ["Finding", "TrainingReport"],
    "_checks.watch.error": ["NonfiniteError"],
    "_checks.watch.watch": ["watch"],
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
