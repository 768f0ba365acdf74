"""The random PyTorch scripts of `programs.py`."""

import torch

from tests.core.programs import PYTHON_PIECES, Piece, Program, choose_ways

HEADER = """\
import collections
import copy
import random

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

DEVICE = torch.get_default_device()
detach = torch.detach


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(3, 14, bias=False), middle, nn.Linear(14, 2)
        self.register_buffer("scale", torch.full((3,), 1.5))
        self.register_buffer("compiled_calls", torch.tensor(0))

    def forward(self, batch):
        self.compiled_calls += int(torch.compiler.is_compiling())
        x = batch["x"] * self.scale  # promotion
        x = x.log()  # nan
        hidden = self.first(x)
        hidden = torch.where(batch["is_doubled"], 2 * hidden - hidden.detach(), hidden)  # gradient
        {print}
        return self.last(self.middle(hidden).tanh())
"""
MIDDLES = [
    "nn.Identity()",
    "nn.BatchNorm1d(14)",
    "nn.Dropout(0.25)",
    "nn.Sequential(nn.BatchNorm1d(14, momentum=None), nn.Dropout(0.25))",
]
OPTIMIZERS = [
    "SGD(model.parameters(), 0.05, momentum=0.9)",
    "Adam(model.parameters(), 0.01)",
    "AdamW(model.parameters(), 0.01, amsgrad=True, foreach=True)",
    "Adam(model.parameters(), 0.01, fused=True)",
    "RMSprop(model.parameters(), 0.01, centered=True)",
]
SCHEDULERS = [
    ("StepLR(optimizer, 2, 0.8)", "$scheduler.step()"),
    ("CosineAnnealingLR(optimizer, 20)", "$scheduler.step()"),
    ("LambdaLR(optimizer, lambda step: 0.9**step)", "$scheduler.step()"),
    ("ReduceLROnPlateau(optimizer, factor=0.8, patience=0)", "$scheduler.step(loss.item())"),
]
TENSOR_PIECES = [
    Piece(
        "average",
        "swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))",
        after="$average.update_parameters($model)",
    ),
    Piece(
        "teacher",
        "copy.deepcopy(model).requires_grad_(False)",
        after="for old, new in zip($teacher.parameters(), $model.parameters()):\n"
        "    old.data = 0.9 * old.data + 0.1 * new.data",
    ),
    Piece("smoothed", "torch.zeros(())", after="$smoothed.lerp_(loss.detach(), 0.1)"),
    Piece(
        "best", "torch.tensor(9.0)", after="$best = $best.minimum(loss.detach())", is_rebound=True
    ),
    Piece(
        "generator",
        "torch.Generator(DEVICE).manual_seed(1)",
        "weight = weight * (1 + torch.rand((), generator=$generator).item())",
    ),
]


def generate(rng, compiled=None, backend="aot_eager"):
    """`compiled` is None, "model" or "step"."""
    pieces = [
        Piece("model", f"Net({rng.choice(MIDDLES)})"),
        Piece("optimizer", f"torch.optim.{rng.choice(OPTIMIZERS)}"),
    ]
    forward, backward, update = "$model", "loss.backward()", ["$optimizer.step()"]
    if compiled == "model":
        pieces.append(Piece("forward", f"torch.compile(model, backend={backend!r})"))
        forward = "$forward"
    if rng.random() < 0.4:
        pieces.append(Piece("scaler", "torch.amp.GradScaler(DEVICE.type, 4.0, growth_interval=2)"))
        backward = "$scaler.scale(loss).backward()"
        update = ["$scaler.step($optimizer)", "$scaler.update()"]
    if rng.random() < 0.6:
        make, line = rng.choice(SCHEDULERS)
        pieces.append(Piece("scheduler", f"lr_scheduler.{make}"))
        update.append(line)
    update.append(f"$optimizer.zero_grad(set_to_none={rng.random() < 0.5})")
    if rng.random() < 0.4:
        pieces.append(Piece("accumulated", "0", is_rebound=True))
        update = ["$accumulated += 1", "if $accumulated % 2 == 0:", *(f"    {u}" for u in update)]

    # In a compiled step, each piece is likely to cost one more graph.
    python, tensors = (1, 1) if compiled == "step" else (4, 2)
    pieces += rng.sample(PYTHON_PIECES, python) + rng.sample(TENSOR_PIECES, tensors)
    loss = f"loss = ({forward}(batch) - batch['y']).square().mean() * weight"
    printing = "print('rows', len(x))  # print" if rng.random() < 0.5 else ""
    return Program(
        HEADER.replace("{print}", printing),
        pieces,
        "\n".join([loss, backward, *update, "loss = loss.detach()"]),
        choose_ways(rng, pieces),
        f"torch.compile({{}}, backend={backend!r})" if compiled == "step" else "{}",
    )


def batch(x, y, bug=None):
    x = torch.tensor(x, dtype=torch.bfloat16 if bug == "promotion" else torch.float32)
    y = torch.tensor(y, dtype=torch.float32)
    return {"x": x, "y": y, "is_doubled": torch.tensor(bug == "gradient")}
