"""Every number that decides a verdict of check_grad, with its reason.

The reference page shows this table. Numbers that only steer the search, such as the size of a
first step, stay with the code that takes it.
"""

from typing import Annotated

# What a right rule may be off by

RULE_ERROR: Annotated[
    float, "A rule may be off by this share, since people write constants with four digits."
] = 5e-5
SOLVER_ERROR: Annotated[
    float, "The same where a loop stops at a tolerance, and the rule is that of the exact solution."
] = 2e-3
NARROW_KERNEL: Annotated[
    float,
    "Up to this share, an error that changes at random from point to point is the rounding of a "
    "kernel that works in 16 bits inside.",
] = 2.0**-6
NEGLIGIBLE: Annotated[
    float, "Float64 leaves this much of a derivative that is zero, beside an ordinary one."
] = 1e-12

# Finite differences

GRAIN: Annotated[
    float, "Detail finer than this share of an input is rounding, and not the function's shape."
] = 2.0**-20
STAIRS: Annotated[
    float, "Jumps are the rounding of a kernel if this many fit within 40% of an element."
] = 4
MARGIN: Annotated[float, "A measured slope is trusted to this many times its estimated error."] = 4
SHARP: Annotated[float, "A measured slope says something if it is known to this share."] = 0.01
AGREEMENT: Annotated[
    float, "Slopes along a random direction that agree to this share need no closer look."
] = 1e-6
SMOOTH_GAP: Annotated[
    float, "One-sided slopes this close together are parted by curvature, and not by a kink."
] = 3e-5
SHARED_DIRECTION: Annotated[
    float, "Arrays that move together are cleared only if each was measured to this share."
] = 1e-4
COARSEST: Annotated[
    float, "An array whose slope was not measured to this share is left unchecked."
] = 5e-3
LIKE_THE_REST: Annotated[
    float,
    "An array of an inexact function needs no search if its error or its noise is within this many "
    "times that of an array that was searched and passed.",
] = 8
FEW_ELEMENTS: Annotated[
    float, "Up to this many elements are also checked one by one, so a small one cannot hide."
] = 64
BAD_LUCK: Annotated[
    float, "A random sum of errors may come out small, so a resolution is this many tolerances."
] = 30

# Kinks

KINK_SLACK: Annotated[
    float, "A rule may lie this many times its allowed error outside the one-sided slopes."
] = 20
TIE_SHARES: Annotated[
    float, "The shares of tied elements must add up to their joint slope, to this share."
] = 1e-3

# The function's own dtype

SAME_VALUES: Annotated[
    float, "Two runs give the same values if they agree to twice the root of eps, or to this share."
] = 0.06
DTYPE_ERROR: Annotated[
    float,
    "In its own dtype a derivative may be off by this share, or by eps if that is more, beyond "
    "what its roundings explain.",
] = 2.0**-11
ROUNDING_MARGIN: Annotated[
    float, "Rounding explains this many times the error of a shadow that rounds after each step."
] = 4
LOST: Annotated[
    float, "A derivative that is off by this share in its own dtype is not ok, even from rounding."
] = 0.5
TANGENTS: Annotated[
    int, "Forward mode is compared along this many directions, since errors may cancel along one."
] = 6
UNSTABLE_RULE: Annotated[
    float,
    "A custom rule that loses this share to rounding, or twice the root of eps, is unstable.",
] = 5e-3
UNSTABLE_BUILT_IN: Annotated[
    float, "The same with built-in rules only, which the user cannot mend."
] = 0.25
CONDITIONING: Annotated[
    float, "No rule is unstable whose error is within this many times that of rounding its inputs."
] = 16
INVISIBLE: Annotated[
    float, "Nor is one whose error moves the result by at most this many eps, as in saturation."
] = 16
