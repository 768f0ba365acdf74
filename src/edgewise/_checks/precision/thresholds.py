"""Every number that decides what find_precision_loss reports, with its reason.

The reference page shows this table.
"""

from typing import Annotated

ORDINARY: Annotated[
    float,
    "One line may put a result off by this many epsilons of a 16-bit dtype. A rounding is at "
    "most half of one.",
] = 6
ORDINARY_IN_FLOAT32: Annotated[
    float, "The same in float32, where sound kernels that add up long rows lose more."
] = 256
IN_GRADIENTS: Annotated[
    float,
    "Whatever comes from a gradient may be off by this many times more, since the examples of a "
    "batch pull against each other.",
] = 2.5
HARMLESS_IN_GRADIENTS: Annotated[
    float, "In any dtype it may be off by this much, which is one rounding to bfloat16."
] = 2.0**-8
HARMFUL_IN_GRADIENTS: Annotated[
    float,
    "In 16 bits, a gradient or a probability that is off by this much is never ok. For other "
    "results that is the square root of epsilon, at which half of the digits are lost.",
] = 0.5
PROBABILITIES: Annotated[
    float, "One line may put log-probabilities off by this many nats, as a root mean square."
] = 0.05
DOMINANT: Annotated[
    float,
    "In 16 bits, a line that does no such harm is a culprit only if it alone causes this share of "
    "the error.",
] = 0.85
SATURATED: Annotated[
    float, "A sigmoid, a tanh or a softmax has saturated within this many epsilons of 1."
] = 64
MAGNIFIED: Annotated[
    float, "An operation magnifies a relative error if that comes out this many times larger."
] = 8
UNEXPLAINED: Annotated[
    float,
    "From this many epsilons on, a line is a culprit even if its error grows a little at each "
    "step.",
] = 1024
ALIGNED: Annotated[
    float,
    "Roundings lean one way if their effect is this many times that with alternating signs.",
] = 4
CARRIED: Annotated[
    float,
    "Updated weights and other state may be off by this much in any dtype, since Adam turns the "
    "noise in a zero gradient into a step.",
] = 2.0**-10
STALLED: Annotated[
    float, "An element or an array has stalled if it moves less than this share of the way."
] = 0.5
LOST: Annotated[
    float, "An update is lost if this share of its sum of squares is due in stalled elements."
] = 1 / 3
GROSS: Annotated[
    float,
    "An error that comes by way of comparisons or indices counts from this size on. So does any "
    "error of a float32 gradient.",
] = 0.1
ALIKE: Annotated[
    float,
    "It must also correlate this much with the error that opposite roundings give. Near ties "
    "that tip by chance do not.",
] = 0.35
WITHOUT_DIGITS: Annotated[
    float, "A note says so if this share of a result's elements is small and has no correct digit."
] = 0.05
JUMP: Annotated[
    float,
    "An element that is zero or masked in only one run is a changed decision, if it is off by this "
    "many times more than any that both runs keep.",
] = 4
