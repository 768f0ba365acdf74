"""The same values in other places: a reshape, a transpose, a slice or a broadcast."""

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgewise import find_divergence
from tests.checks.divergence.answers import (
    assert_diverges_in,
    assert_pattern,
    assert_same,
    normal,
)


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return nn.Linear(16, 16)


def assert_rearranged_in(report, function):
    assert_diverges_in(report, function)
    assert_pattern(report, "A different layout")


def test_a_reshape_that_mixes_the_batch_many_lines_before_it_shows(layer):
    def loss(x, is_mixed=False):
        hidden = layer(x)
        if is_mixed:
            hidden = hidden.transpose(0, 1).reshape(hidden.shape)  # <- here
        for _ in range(8):
            hidden = layer(hidden.tanh())
        return F.cross_entropy(hidden.flatten(0, 1), torch.arange(12))

    report = find_divergence(loss, lambda x: loss(x, True), normal(2, 6, 16))
    assert_rearranged_in(report, loss)
    assert report.agreed[0].source == "hidden = layer(x)"


def test_a_view_that_mixes_the_heads(layer):
    def scores(x, is_mixed=False):
        queries = layer(x)
        heads = queries.view(2, 6, 4, 4).transpose(1, 2)
        if is_mixed:
            heads = queries.view(2, 4, 6, 4)  # <- here
        return heads @ heads.mT

    report = find_divergence(scores, lambda x: scores(x, True), normal(2, 6, 16))
    assert_rearranged_in(report, scores)


def test_a_view_of_an_input_in_place_of_a_transpose():
    def totals(x, is_mixed=False):
        steps = x.transpose(0, 1)
        if is_mixed:
            steps = x.view(5, 3, 8)  # <- here
        return steps.sum(0)

    assert_rearranged_in(
        find_divergence(totals, lambda x: totals(x, True), normal(3, 5, 8)), totals
    )


def test_a_reshape_in_jax():
    def totals(x, is_mixed=False):
        hidden = jnp.tanh(x)
        if is_mixed:
            hidden = hidden.transpose(1, 0, 2).reshape(hidden.shape)  # <- here
        for _ in range(8):
            hidden = jnp.sin(hidden)
        return hidden.sum(1)

    x = jnp.asarray(normal(2, 6, 16).tolist())
    assert_rearranged_in(find_divergence(totals, lambda x: totals(x, True), x), totals)


def test_a_harmless_layout_is_not_blamed_for_a_later_bug(layer):
    def time_first(x, axis):
        hidden = layer(x.transpose(0, 1).contiguous()).transpose(0, 1)
        return hidden.softmax(axis)  # <- here

    def reference(x):
        return layer(x).softmax(2)

    x = normal(2, 6, 16)
    assert_same(find_divergence(reference, lambda x: time_first(x, 2), x))
    assert_diverges_in(find_divergence(reference, lambda x: time_first(x, 1), x), time_first)


def test_a_lookup_with_other_indices_is_no_rearrangement():
    words, places = nn.Embedding(20, 16), nn.Embedding(20, 16)

    def embed(positions):
        tokens = words(torch.arange(6))
        offsets = places(positions)  # <- here
        return (tokens + offsets).tanh()

    report = find_divergence(lambda: embed(torch.arange(6)), lambda: embed(torch.arange(6) + 2))
    assert_diverges_in(report, embed, most=3)
    assert "A different layout" not in str(report)


def test_a_mask_that_broadcasts_is_called_so_and_not_a_factor():
    mask = (torch.arange(30) < 20).float()
    losses = (normal(30).abs() + 1) * mask

    def loss(mask):
        return (losses.square() * mask).sum() / mask.sum()

    report = find_divergence(lambda: loss(mask), lambda: loss(mask[:, None]))
    assert_pattern(report, "pairs every element with every other, which gives shape [30, 30]")
    assert "constant factor" not in str(report)


@pytest.mark.parametrize(
    "masked",
    [lambda x, keep: torch.where(keep, x, 0), lambda x, keep: x.masked_fill(~keep, 0)],
    ids=["where", "masked_fill"],
)
def test_a_selection_that_broadcasts(masked):
    x, keep = normal(6), torch.arange(6) < 4
    pair = lambda: masked(x, keep).exp().sum(), lambda: masked(x, keep[:, None]).exp().sum()
    assert_pattern(find_divergence(*pair), "A broadcast")


def test_a_view_before_another_operation_is_listed():
    weight = normal(8, 12, seed=1)

    def patches(images):
        rows = images.view(2, 4, 12)  # <- here
        return (rows @ weight.T).mT.flatten(1)

    def reference(images):
        return F.conv2d(images, weight.view(8, 3, 2, 2), stride=2).flatten(1)

    assert_diverges_in(find_divergence(reference, patches, normal(2, 3, 4, 4)), patches, most=3)
