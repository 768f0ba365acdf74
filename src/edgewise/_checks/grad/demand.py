"""Estimates the memory that check_grad takes, and refuses early a call that cannot fit."""

from typing import NamedTuple

from edgewise._core.footprint import Usage
from edgewise._core.memory import FIXED_BYTES, FLOAT64_BYTES, require_room

# Bytes for each element. The least that check_grad takes on the host: an array that is varied has
# a float64 copy and two float64 gradients, a constant has the copy, and a result several vectors.
_VARIED, _CONSTANT, _RESULT = 24, 8, 56
# The most that it takes on an accelerator, where it keeps directions and gradients of small inputs.
_VARIED_ON_DEVICE, _SMALL_INPUTS, _KEPT_OF_SMALL_INPUTS = 48, 2**22, 64
# For so few bytes, asking the system for its free memory would be a good part of the check.
_ALWAYS_FITS = 2**20


class GradientDemand(NamedTuple):
    """What decides how much memory check_grad takes."""

    # None if the inputs are on the host.
    free_on_device: int | None
    how_to_leave_out: str
    # Counts of elements.
    varied: int
    constant: int = 0
    results: int = 0
    # The bytes that a run takes on the device for its own arrays.
    in_one_run: int = 0

    def require(self, order: int = 1) -> None:
        purpose = f"to vary {self.varied:,} elements"
        advice = f"pass one layer as fn, choose arguments with `argnums`, {self.how_to_leave_out}"
        on_host, constants = _RESULT * self.results, _CONSTANT * self.constant
        if self.free_on_device is None:
            on_host += _VARIED * self.varied + constants
        else:
            kept = _KEPT_OF_SMALL_INPUTS * min(self.varied, _SMALL_INPUTS)
            growing = _VARIED_ON_DEVICE * self.varied + kept + self.in_one_run
            # The graph of a backward pass is about twice that of its forward pass.
            needed = growing * (1 if order == 1 else 3) + constants + FIXED_BYTES
            require_room("check_grad", needed, self.free_on_device, purpose, advice)
        if on_host > _ALWAYS_FITS:
            require_room("check_grad", on_host, None, purpose, advice)


def require_room_for_program(needed: int, free_on_device: int) -> None:
    require_room(
        "check_grad", needed, free_on_device, "to run fn in float64", "pass one layer as fn"
    )


def bytes_of_shadow(forward: Usage) -> int:
    """For a forward and a backward pass in float64, from what the forward pass holds as it is."""
    # The backward pass adds the gradients of one op, and rounding copies each of its results.
    return FLOAT64_BYTES * (forward.peak + forward.written + 4 * forward.largest_op)
