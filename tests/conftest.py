import jax
import pytest
import torch

from tests.frameworks import FRAMEWORKS


@pytest.fixture(params=FRAMEWORKS)
def fw(request):
    return FRAMEWORKS[request.param]


@pytest.fixture(autouse=True)
def fresh_frameworks():
    torch.manual_seed(0)
    yield
    jax.config.update("jax_enable_x64", False)
