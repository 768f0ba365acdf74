"""What the tests of `watch` in both trainers share."""

import torch

from tests.stacks.networks import examples
from tests.stacks.states import bits


def data(bad=(), count=48):
    """The `bad` rows have a zero target, which gives `distance` a NaN gradient."""
    x, y = examples(count=count)
    y[list(bad), 0] = 0
    return x, y


def state_of(model, optimizer, scheduler):
    parts = [part.state_dict() for part in (model, optimizer, scheduler)]
    return bits([parts, torch.get_rng_state()])
