"""A stand-in GPU: a `cuda` device for a CPU-only build of PyTorch, and a disguise for JAX's CPU.

``python -m tests.standin ARGUMENTS`` runs ``python ARGUMENTS`` on it. It finds bugs in code that is
meant for a GPU, and proves nothing about a real one. docs/contributing/gpu.md says what it
imitates. This module has the switches and gauges that tests use.
"""

import ctypes
import os
from contextlib import contextmanager
from functools import cache

# It holds the path of the compiled library, in a process that runs on the stand-in.
VARIABLE = "EDGEWISE_STANDIN"
CAPACITY = 80 * 2**30


def is_active():
    return bool(os.environ.get(VARIABLE)) and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


@cache
def native():
    library = ctypes.CDLL(os.environ[VARIABLE], ctypes.RTLD_GLOBAL)
    for gauge in (library.standin_allocated, library.standin_peak, library.standin_capacity):
        gauge.restype = ctypes.c_long
    return library


@contextmanager
def without_float64():
    """As on Apple's GPUs."""
    native().standin_allow_float64(False)
    try:
        yield
    finally:
        native().standin_allow_float64(True)


@contextmanager
def limited_to(capacity):
    """Within the block the device has this many bytes, and raises when they are used up."""
    native().standin_set_capacity(ctypes.c_long(int(capacity)))
    try:
        yield
    finally:
        native().standin_set_capacity(ctypes.c_long(CAPACITY))


def revive():
    """Says whether a kernel's assert had failed. A real GPU would need a new process."""
    return bool(native().standin_revive())
