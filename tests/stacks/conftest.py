import os
from unittest import mock

import pytest

pytest.register_assert_rewrite("tests.stacks.promises")


@pytest.fixture(autouse=True)
def own_environment():
    """Trainers pass their settings on in environment variables, and leave them there."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def fresh_accelerate():
    """accelerate keeps its settings for the whole process, and refuses others."""
    yield
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
