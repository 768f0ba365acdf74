"""A model that is distributed over processes stays synchronized after a diagnostic."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.core.diagnostics import EAGER
from tests.processes import isolated, join_ranks


def backward(model, x):
    loss = model(x).sum()
    loss.backward()
    return loss


@isolated(ranks=2)
def test_ddp_keeps_its_gradients_and_still_averages_them():
    x = torch.full((1, 2), 1.0 + join_ranks())

    def assert_it_averages(model, when):
        # DDP rebuilds its buckets after the first step.
        for _ in range(3):
            model.zero_grad()
            backward(model, x)
            assert model.module.weight.grad.tolist() == [[1.5, 1.5]], when

    for are_views in (False, True):
        model = DistributedDataParallel(nn.Linear(2, 1), gradient_as_bucket_view=are_views)
        assert_it_averages(model, "at first")
        for name, diagnose in EAGER.items():
            when = f"after {name}, with gradient_as_bucket_view={are_views}"
            diagnose(*((model, x) if name == "check_grad" else (backward, model, x)))
            assert model.module.weight.grad.tolist() == [[1.5, 1.5]], when
            assert_it_averages(model, when)
