"""A long NumPy array of strings or dates is one value, and any element of it counts."""

import numpy as np
import pytest
import torch

from edgewise import find_divergence


def returning(labels):
    return lambda x: (x.sin(), labels.copy())


@pytest.mark.parametrize("dtype", ["U4", "S4", "M8[s]"])
def test_one_element_that_differs_is_seen_in_the_checksum(dtype):
    labels, x = np.arange(2000).astype(dtype), torch.ones(2)
    changed = labels.copy()
    changed[1234] = labels[0]
    assert find_divergence(returning(labels), returning(labels), x).verdict == "same"
    report = find_divergence(returning(labels), returning(changed), x)
    assert (report.verdict, "checksum" in str(report)) == ("different", True), str(report)


def test_the_same_strings_at_another_width_are_the_same():
    narrow, wide = (returning(np.arange(2000).astype(dtype)) for dtype in ("U4", "U9"))
    assert find_divergence(narrow, wide, torch.ones(2)).verdict == "same"
