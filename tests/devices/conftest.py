"""The tests in this folder need --device gpu, real or stand-in, unless they are `any_device`."""

import pytest

from tests import standin


@pytest.fixture
def gpu(pytestconfig):
    """For an `any_device` test that needs a GPU all the same."""
    if pytestconfig.getoption("--device") != "gpu":
        pytest.skip("needs --device gpu")


@pytest.fixture(autouse=True)
def needs_a_gpu(request):
    if not request.node.get_closest_marker("any_device"):
        request.getfixturevalue("gpu")


@pytest.fixture
def stand_in():
    """For what a real GPU cannot be made to do, or would not survive."""
    if not standin.is_active():
        pytest.skip("needs the stand-in")
    import torch  # noqa: F401  Importing it starts the device.

    yield standin
    assert not standin.revive(), "a kernel's assert failed"
