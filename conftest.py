"""Gives tests and doctests the same device and the same strictness as the pages."""

import os

import pytest

from edgewise_site import device, strict_warnings


def pytest_addoption(parser):
    parser.addoption("--device", choices=device.DEVICES, default="cpu")


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        # The workers fill the cores already.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    try:
        device.select(config.getoption("--device"))
    except device.DeviceError as error:
        raise pytest.UsageError(str(error)) from None
    for message, category, module in strict_warnings.TOLERATED:
        config.addinivalue_line("filterwarnings", f"ignore:{message}:{category.__name__}:{module}")
