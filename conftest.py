"""Gives tests and doctests the same device and the same strictness as the pages."""

import atexit
import doctest
import gc
import os
from functools import partial

import pytest

from edgewise._core.undo.journal import Journal
from edgewise_site import device, placement, speed, strict_warnings


def pytest_addoption(parser):
    parser.addoption("--device", choices=device.DEVICES, default="cpu")


def pytest_configure(config):
    # Or what a diagnostic prints would depend on the speed of the machine.
    os.environ["EDGEWISE_PROGRESS"] = "0"
    speed.collect_garbage_rarely()
    # Or Python would spend seconds on the frameworks' objects as it exits.
    atexit.register(gc.freeze)
    if config.getoption("numprocesses", None):
        # The workers fill the cores already. They inherit this before they import NumPy.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    try:
        device.select(config.getoption("--device"))
    except device.DeviceError as error:
        raise pytest.UsageError(str(error)) from None
    for message, category, module in strict_warnings.TOLERATED:
        config.addinivalue_line("filterwarnings", f"ignore:{message}:{category.__name__}:{module}")


@pytest.fixture(autouse=True)
def arrays_are_on_the_device(request, monkeypatch):
    """What a diagnostic is given, what a doctest leaves behind, and the defaults afterwards."""
    require = partial(placement.require, request.config.getoption("--device"))
    start = Journal.__init__

    def checked_start(journal, call):
        require({"arguments": [call.fn, call.args, call.kwargs]})
        start(journal, call)

    if not request.node.get_closest_marker("any_device"):
        monkeypatch.setattr(Journal, "__init__", checked_start)
    if isinstance(request.node, pytest.DoctestItem):
        # A reader who copies an example does not have the names of its module.
        request.node.dtest.globs.clear()
        request.node.dtest.globs.update(__name__="__main__", require_device=require)
        request.node.dtest.examples.append(doctest.Example("require_device(globals())", ""))
    yield
    require({})
