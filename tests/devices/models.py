"""Small stock models with their default settings, each with a batch and a loss."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn


class Task(NamedTuple):
    model: nn.Module
    batch: Any
    loss_of: Any


def _regression(model, *shape, pick=lambda y: y):
    def loss_of(model, x):
        y = pick(model(x)).float()
        return F.mse_loss(y, torch.linspace(-1, 1, y.numel()).view(y.shape))

    return Task(model, torch.randn(shape), loss_of)


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 32, activation="gelu", batch_first=True)
    return _regression(layer, 2, 20, 32)


def convolutions():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Dropout2d(), nn.Conv2d(8, 8, 3)
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(32, 5)
    labels = torch.randint(5, (4,))
    return Task(
        nn.Sequential(*layers, *head),
        torch.randn(4, 3, 10, 10),
        lambda model, x: F.cross_entropy(model(x), labels),
    )


def lstm():
    return _regression(nn.LSTM(8, 8, 2), 5, 2, 8, pick=lambda y: y[0])


def gru():
    return _regression(nn.GRU(8, 8, bidirectional=True), 5, 2, 8, pick=lambda y: y[0])


class _GraphLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.update = nn.Linear(8, 8), nn.Linear(8, 4)
        self.register_buffer("edges", torch.randint(12, (2, 200)))

    def forward(self, x):
        messages = self.message(x).tanh().index_select(0, self.edges[0]).float()
        return self.update(torch.zeros_like(x).index_add(0, self.edges[1], messages) / 16)


def graph():
    return _regression(_GraphLayer(), 12, 8)


def _language_model(name, config, **sizes):
    transformers = pytest.importorskip("transformers")
    sizes |= {"vocab_size": 40, "hidden_size": 32, "num_attention_heads": 2}
    model = getattr(transformers, name)(getattr(transformers, config)(num_hidden_layers=1, **sizes))
    ids, mask = torch.randint(1, 40, (2, 6)), torch.ones(2, 6, dtype=torch.long)
    mask[1, 4:] = 0
    return Task(model, ids, lambda model, ids: model(ids, attention_mask=mask, labels=ids).loss)


def bert():
    sizes = {"intermediate_size": 32, "max_position_embeddings": 8}
    return _language_model("BertForMaskedLM", "BertConfig", **sizes)


def gpt2():
    return _language_model("GPT2LMHeadModel", "GPT2Config", n_positions=8)


def llama():
    return _language_model("LlamaForCausalLM", "LlamaConfig", intermediate_size=32)


MODELS = [encoder, convolutions, lstm, gru, graph, bert, gpt2, llama]


def loss_function(task, dtype=None):
    """From a model and a batch to the loss, under autocast if there is a `dtype`."""

    def loss(model, batch):
        device = torch.get_default_device().type
        with torch.autocast(device, dtype) if dtype else nullcontext():
            return task.loss_of(model, batch)

    return loss


def training_step(task, dtype=None, optimizer=torch.optim.AdamW):
    optimizer, loss_of = optimizer(task.model.parameters()), loss_function(task, dtype)
    # Without a scale, small gradients really underflow in float16.
    scaler = torch.amp.GradScaler(init_scale=1024, enabled=dtype is torch.float16)

    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(task.model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step
