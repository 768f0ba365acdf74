"""The ways to run a call that several checks share."""

from edgewise._core.backend import Backend
from edgewise._core.footprint import Footprint
from edgewise._core.loss import Grad
from edgewise._core.ops import Observer
from edgewise._core.outputs import Outputs, collect
from edgewise._core.undo.journal import Journal


def run_call(
    backend: Backend, journal: Journal, grad: Grad, observer: Observer | None = None
) -> Outputs:
    """With `grad`, its backward pass too. Only within `journal.undoing`."""
    if grad:
        return backend.differentiate(journal, grad, observer)
    return collect(journal, journal.execute(journal.invoke, observer))


def footprint_of(backend: Backend, journal: Journal, grad: Grad) -> Footprint:
    """It takes one run, op by op, unless the call stays on the host."""
    footprint = Footprint(backend.devices)
    if journal.on_any_rank(journal.may_use_accelerator()):
        with journal.undoing():
            run_call(backend, journal, grad, footprint)
    return footprint
