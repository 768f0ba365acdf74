"""Imports no framework itself: pytest loads it even for the doctests, where one is enough."""

import pytest

from tests.sweeps import (  # noqa: F401
    pytest_addoption,
    pytest_collection_modifyitems,
    pytest_configure,
)


@pytest.fixture(params=["torch", "jax"])
def fw(request):
    from tests.frameworks import FRAMEWORKS

    return FRAMEWORKS[request.param]


@pytest.fixture(autouse=True)
def fresh_frameworks():
    import jax
    import torch

    torch.manual_seed(0)
    yield
    jax.config.update("jax_enable_x64", False)
