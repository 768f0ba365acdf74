"""`NonfiniteError.find_rows` finds the rows of the bad batch in a dataset."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from edgewise import watch
from tests.checks.watch.runs import Run, caught


def test_the_rows_of_a_bad_batch_are_found_in_a_dataset():
    x, y = torch.randn(20, 3), torch.randn(20, 2)
    y[7, 0], x[12, 1] = 0, math.nan
    step, dataset = watch(Run().step), TensorDataset(x, y)
    assert caught(step, x[[9, 7, 2]], y[[9, 7, 2]]).find_rows(dataset) == [2, 7, 9]
    assert caught(step, x[[12, 3]], y=y[[12, 3]]).find_rows(dataset) == [12]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_are_found(side):
    rows = [{"ids": [*range(5, 7 + i % 2), i + 10], "label": 1, "text": "a"} for i in range(6)]
    chosen = [torch.tensor(rows[i]["ids"]) for i in (4, 1)]
    batch = {"ids": nn.utils.rnn.pad_sequence(chosen, True, padding_side=side)}
    error = caught(watch(lambda batch: (-1.0 * batch["ids"]).sqrt()), batch)
    assert error.find_rows(rows) == [1, 4]


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor


ROWS = [[3, 5], [5, 3], [3, 5, 8], [3, 5, 8, 9], [7, 2, 4]]
COLLATORS = {
    "time first": nn.utils.rnn.pad_sequence,
    "dataclass": lambda rows: Batch(nn.utils.rnn.pad_sequence(rows, True)),
}


@pytest.mark.parametrize("name", COLLATORS)
def test_rows_are_distinguished_from_their_prefixes_despite_dropped_columns(name):
    dataset = [{"ids": ids, "dropped": list(range(i, i + 9))} for i, ids in enumerate(ROWS)]
    batch = COLLATORS[name]([torch.tensor(ROWS[i]) for i in (0, 3, 4)])
    step = watch(lambda batch, best: (-1.0 * getattr(batch, "ids", batch)).sqrt())
    assert caught(step, batch, torch.tensor([math.inf])).find_rows(dataset) == [0, 3, 4]


def test_a_step_with_no_batch_has_no_rows():
    x = -torch.ones(1)
    error = caught(watch(lambda: x.log()))
    assert "find_rows(" not in str(error)
    with pytest.raises(ValueError, match="contain no batch"):
        error.find_rows([])
