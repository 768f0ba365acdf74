"""The network and the data for stacks that bring no model of their own."""

import numpy as np
import torch
from torch import nn


class Network(nn.Module):
    """Its forward pass advances the RNG state and updates buffers."""

    def __init__(self, bug):
        super().__init__()
        self.bug = bug
        self.first = nn.Linear(3, 4)
        self.norm = nn.BatchNorm1d(4)
        self.dropout = nn.Dropout(0.25)
        self.last = nn.Linear(4, 2)

    def forward(self, x):
        hidden = self.bug(self.first(x)).tanh()
        return self.last(self.dropout(self.norm(hidden)))


def examples(convert=torch.as_tensor, count=8, seed=0):
    """Inputs of width 3, and targets of width 2."""
    generator = np.random.default_rng(seed)
    return [convert(generator.standard_normal((count, width), np.float32)) for width in (3, 2)]


def squared_error(model, x, y):
    return nn.functional.mse_loss(model(x), y)
