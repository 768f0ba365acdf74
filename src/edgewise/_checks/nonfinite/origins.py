"""Turns the labels on a bad result into the `Origin` that a report shows."""

import inspect

import numpy as np

from edgewise._checks.nonfinite.cures import cure
from edgewise._checks.nonfinite.report import Origin
from edgewise._checks.nonfinite.tracker import Array, Result, Tracker, real
from edgewise._core.call import Call
from edgewise._core.location import definition


def first_origin(tracker: Tracker, labels: Array, result: Result) -> Origin | None:
    # A fault of the forward pass goes first, since it spoils the gradient too.
    label = min(map(int, real(labels)), key=lambda label: (label % 2, label), default=None)
    return None if label is None else _origin(tracker, label, result)


def _origin(tracker: Tracker, label: int, result: Result) -> Origin:
    birth = tracker.births[label // 2]
    facts = {
        "value": birth.value,
        "dtype": birth.dtype,
        "index": birth.index,
        "reaches": result.name,
    }
    if birth.site is None:
        argnum, path = birth.place or (None, "")
        return Origin(phase="input", argnum=argnum, path=path, advice=cure(birth, "input"), **facts)  # type: ignore[arg-type]
    is_backward = (label % 2 or result.role == "gradient") and label // 2 not in tracker.in_a_loss
    line, *callers = birth.site.lines
    return Origin(
        phase="backward" if is_backward else "forward",
        filename=line.filename,
        lineno=line.lineno,
        op=birth.site.op,
        operands=birth.operands,
        is_elementwise=birth.is_pointwise,
        steps=birth.site.steps,
        module=birth.site.module,
        callers=tuple(callers),
        advice=cure(birth, "backward" if is_backward else "forward"),
        **facts,  # type: ignore[arg-type]
    )


def compiled_origin(call: Call, result: Result) -> Origin:
    function = inspect.unwrap(call.fn)
    code = getattr(getattr(function, "forward", function), "__code__", None)
    line = definition(code.co_filename, code.co_firstlineno) if code else definition("<fn>", 0)
    index = tuple(map(int, np.argwhere(~np.isfinite(result.values))[0]))
    return Origin(
        phase="backward" if result.role == "gradient" else "forward",
        filename=line.filename,
        lineno=line.lineno,
        op="the compiled program",
        value=result.values[index].item(),
        dtype=result.dtype,
        index=index,
        reaches=result.name,
        advice=(
            "Op by op it is finite, so no one line is at fault. The compiler rounds differently, "
            "which can push a value over the edge of a domain, as when a difference that should "
            "be zero goes under a root. Clamp such operands."
        ),
    )
