"""The one comparison of two arrays, against plain NumPy."""

import math

import numpy as np
import pytest
import torch

from edgewise._core.compare import PIECE, Comparison
from edgewise._core.layouts import arranged


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_the_measures_are_those_of_numpy_across_pieces(convert, scale):
    first = np.random.default_rng(0).normal(size=2 * PIECE + 5)
    second = first.copy()
    second[[3, PIECE + 7]] += 0.1, 9
    compared = Comparison(convert(first * scale), convert(second * scale))
    sizes = np.array([compared.norm, compared.distance, compared.typical, compared.largest]) / scale
    expected = np.linalg.norm(first), math.hypot(0.1, 9), abs(first).mean(), abs(first).max()
    np.testing.assert_allclose(sizes, expected)
    assert (compared.changed, compared.gap(scale).position) == (2, PIECE + 7)


@pytest.mark.parametrize(
    ("first", "second", "largest"),
    [
        ([1, 2, 1e9], [1, 3, 1e9], 2),
        ([1, 2, -1e9, -2e9, 1e4, 1e4], [1, 3, -1e9, -2e9, 1e4, 1e4], 2),
        ([1, -1e4 + 3, -1e4 - 5], [1, -1e4 + 3, -1e4 - 5], 1),
        ([1, -1e9, -1e9], [1, -998244352, -998244352], 1),
        ([1, -np.inf], [1, -np.inf], 1),
        # Other values, other places, nothing beside it, and no gap below it.
        ([1, -2e4, -2e4], [1, -2.2e4, -2.2e4], 2e4),
        ([1, 1e9, 1e9], [1e9, 1, 1e9], 1e9),
        ([0, 1e9, 1e9], [0, 1e9, 1e9], 1e9),
        ([500, 2000, 2000], [500, 2000, 2000], 2000),
    ],
)
def test_a_mask_is_a_large_value_that_both_sides_have_at_the_same_places(first, second, largest):
    assert Comparison(np.array(first, float), np.array(second, float), 2**-7).largest == largest


@pytest.mark.parametrize("other", [0, np.nan, -np.inf])
def test_an_infinity_on_one_side_is_infinitely_far(other):
    ends = np.array([1, np.inf]), np.array([1, other])
    for first, second in (ends, ends[::-1]):
        assert Comparison(first, second).distance == math.inf
        assert Comparison(first, second).gap(1) == (1, 1)


def test_integers_that_float64_cannot_tell_apart():
    assert Comparison(np.array([2**60]), np.array([2**60 + 1])).changed == 1


def test_the_shapes_alone_decide_a_layout():
    x = np.arange(96).reshape(2, 3, 4, 4)
    for other in (
        x.transpose(0, 2, 3, 1),
        x.reshape(6, 16),
        x[None],
        x.transpose(2, 0, 3, 1)[:, None],
    ):
        np.testing.assert_array_equal(arranged(other, x.shape), x)
    assert arranged(x.reshape(8, 12), x.shape) is None
