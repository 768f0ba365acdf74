"""Refuses a check that cannot fit, before it has taken the memory of the user's run."""

import psutil

# The least that a check takes, in bytes for each element. An array that is varied has a float64
# copy and two float64 gradients. A constant has the copy, and a result several vectors on the host.
_VARIED, _CONSTANT, _RESULT = 24, 8, 56
_COMPARED = 10


def require_memory(
    varied: int, constant: int, results: int, free_on_device: int | None, how_to_leave_out: str
) -> None:
    """Takes counts of elements. `free_on_device` is None for inputs that are on the host."""
    inputs, outputs = _VARIED * varied + _CONSTANT * constant, _RESULT * results
    free = psutil.virtual_memory().available
    needs = [("the host", inputs + outputs, free)]
    if free_on_device is not None:
        needs = [("the device", inputs, free_on_device), ("the host", outputs, free)]
    for place, needed, available in needs:
        if needed > available:
            raise MemoryError(
                f"check_grad needs at least {needed / 2**30:,.1f} GiB on {place} to vary "
                f"{varied:,} elements, and {available / 2**30:,.1f} GiB are free. Check a part: "
                f"pass one layer as fn, choose arguments with `argnums`, {how_to_leave_out}, or "
                "use a smaller batch"
            )


def require_room_for_float64(results: int, free_on_device: int | None, copies: int = 1) -> None:
    """Each element of the results has a copy and a twin. What fn holds on the way comes on top."""
    needed, place = _COMPARED * copies * results, "the device" if free_on_device else "the host"
    available = free_on_device or psutil.virtual_memory().available
    if needed > available:
        raise MemoryError(
            f"a run in float64 needs at least {needed / 2**30:,.1f} GiB on {place} for the "
            f"{results:,} numbers that fn returns or changes, and {available / 2**30:,.1f} GiB "
            "are free. Check a part: pass one layer as fn, leave out the gradient or the "
            "optimizer, or use a smaller batch"
        )
