"""Chooses the arithmetic to measure in: the most precise that gives the function's own values."""

import math
from dataclasses import replace

import numpy as np

from edgewise._checks.grad import thresholds
from edgewise._checks.grad.directions import norm, unit
from edgewise._checks.grad.interfaces import Mode, Subject
from edgewise._checks.grad.point import Point, Weights
from edgewise._checks.grad.probes import Inputs
from edgewise._checks.grad.survey import Survey
from edgewise._checks.grad.vectors import Places, Vector
from edgewise._core.dtypes import FLOAT64, TF32, narrowest
from edgewise._core.report import is_out_of_memory, quoted_error

# Rounding inside a function can move its result by this much, and a nudge need not show it.
_DRIFT = 0.005


def native_eps(subject: Subject) -> float:
    eps = subject.native.precision.eps
    # A program that is all in float64 has no float32 operand to round, whatever its kernels hide.
    return max(eps, TF32.eps) if eps > FLOAT64.eps and subject.may_use_tf32 else eps


def tolerance_for(eps: float) -> float:
    """The relative difference that rounding may cause in a long computation."""
    return max(1e-6, min(thresholds.SAME_VALUES, 2 * math.sqrt(eps)))


def same_results(
    subject: Subject, first: Vector, second: Vector, blur: Vector | None = None
) -> bool:
    if len(first) != len(second):
        return False
    difference = first - second
    if not math.isfinite(difference.sum()):
        if (np.isnan(second) & ~np.isnan(first)).any():
            return False
        difference[~np.isfinite(first)] = 0
        first = np.nan_to_num(first, posinf=0, neginf=0)
    tolerance = tolerance_for(native_eps(subject))
    for leaf in subject.outputs:
        slack = narrowest([leaf.dtype]).smallest * leaf.size
        if blur is not None:
            slack += 8 * norm(blur[leaf.span])
        size = norm(first[leaf.span])
        if not norm(difference[leaf.span]) <= tolerance * size + slack:
            return False
    return True


def start_survey(
    subject: Subject, inputs: Inputs, mode: Mode, ignored: Places, weights: list[Weights]
) -> tuple[Survey, str]:
    """A survey in the highest precision that works, and why a higher one did not."""
    y, obstacle = subject.results[0], ""
    native = Point(subject.native, mode, subject.space, subject.inputs, inputs.x, ignored)
    for program in subject.shadows():
        survey = Survey(inputs, replace(native, program=program), weights, subject.journal.progress)
        try:
            if _reproduces(subject, survey.point, inputs, y):
                for autodiff in survey.autodiffs:
                    autodiff.along(unit(inputs.leaves[0].start))
                return survey, obstacle
            problem = "gives different values"
        except Exception as error:
            if is_out_of_memory(error):
                raise
            problem = f"raises {quoted_error(error)}"
        obstacle = obstacle or f"in {program.precision.name} it {problem}"
    return Survey(inputs, native, weights, subject.journal.progress), obstacle


def _reproduces(subject: Subject, point: Point, inputs: Inputs, y: Vector) -> bool:
    if same_results(subject, y, point.y):
        return True
    # An ill-conditioned function magnifies rounding as much as it magnifies a nudge.
    nudges = [inputs.nudge(seed, inputs.sizes) for seed in range(3)]
    blur = np.fmax.reduce([np.abs(point.change(n, native_eps(subject))) for n in nudges])
    # A small result, such as a confident loss, keeps the rounding of the terms that cancel in it.
    cancelled = native_eps(subject) * max(
        1.0, *(float(inputs.sizes(x).max()) for x in inputs.leaves)
    )
    return same_results(
        subject, y, point.y, np.nan_to_num(blur) + cancelled + _DRIFT * np.abs(point.y)
    )
