"""Sees in a few runs that a derivative is plainly wrong.

It does not rule out a tie, a ripple or the rounding of a kernel, as `elements` does. So it is only
trusted once a full search has found a bug, in other arrays or in a custom rule by itself.
"""

import math

import numpy as np

from edgewise._checks.grad import thresholds
from edgewise._checks.grad.differences import QUICK_STEP, Gauge
from edgewise._checks.grad.directions import AnyDirection, Field, unit
from edgewise._checks.grad.elements import Finding
from edgewise._checks.grad.point import Autodiff
from edgewise._checks.grad.probes import Inputs
from edgewise._checks.grad.vectors import Leaf
from edgewise._core.dtypes import FLOAT64

# The second is for a kernel that computes in float32, whose noise swamps the first.
_STEPS = (QUICK_STEP, 2.0**-12)
# An error is plain if it is this many times the doubt about the measured derivative.
_PLAIN = 8


def is_plainly_off(inputs: Inputs, autodiff: Autodiff, direction: Field) -> bool:
    # The errors of many arrays may nearly cancel, and a false alarm here only costs time. But a
    # solver is always a little off, and its rule takes as long to check as the whole function.
    allowed = _least_error(inputs) / (1 if inputs.iterates else thresholds.BAD_LUCK)
    return _measured_if_off(autodiff, direction, allowed) is not None


def find_plain_error(
    inputs: Inputs, autodiff: Autodiff, leaf: Leaf, is_expected: bool
) -> Finding | None:
    """At one element, or else in the whole array. It `is_expected` behind a wrong rule."""
    allowed = _least_error(inputs)
    if not is_expected:
        allowed = 4 * inputs.allowance(leaf) + thresholds.NARROW_KERNEL
    whole = inputs.broad.only(leaf)
    for place in (likeliest(autodiff, whole), None):
        length = 1.0 if place is None else inputs.scale_at(place)
        direction = whole if place is None else unit(place, length)
        measured = _measured_if_off(autodiff, direction, allowed)
        # A kernel that rounds is flat up close, but so is a quantizer with a wrong rule.
        if measured is None or not (measured or is_expected):
            continue
        weights, output = autodiff.weights.values, None
        if len(weights) == 1:
            length, output = length * float(weights[0]), 0
        return Finding(
            leaf, place, autodiff, autodiff.along(direction) / length, measured / length, output
        )
    return None


def likeliest(autodiff: Autodiff, direction: Field) -> int:
    """The element of one array at which an error is easiest to measure."""
    (leaf,) = direction.leaves
    moves = direction.on(leaf)
    if autodiff.point.mode == "reverse":
        return leaf.start + int(np.abs(autodiff.terms(moves)).argmax())
    return leaf.start + int(np.abs(moves.values).argmin())


def _least_error(inputs: Inputs) -> float:
    """Whatever the dtype, since the other terms of a gradient dilute the error of one rule."""
    return 2 * (thresholds.SOLVER_ERROR if inputs.iterates else thresholds.RULE_ERROR)


def _measured_if_off(autodiff: Autodiff, direction: AnyDirection, allowed: float) -> float | None:
    """The measured derivative, if the function is smooth and the error exceeds `allowed`."""
    if autodiff.point.program.precision is not FLOAT64:
        return None
    claimed, size = autodiff.sum_and_norm(direction)
    gauge = Gauge.of(autodiff, direction)
    for step in _STEPS:
        near = gauge.rung(step)
        error = abs(near.derivative - claimed)
        if not math.isfinite(claimed):
            error, size = near.response or 1.0, 0.0
        if not error > allowed * size:
            return None
        far = gauge.rung(5 * step)
        doubt = abs(far.derivative - near.derivative) + far.gap + gauge.rounding / step
        if _PLAIN * doubt < min(error, near.response or error):
            return near.derivative
    return None
