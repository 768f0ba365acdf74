"""A step that edits a DataFrame or saves a model leaves both as they were."""

import pandas as pd
import pytest
import torch
import transformers

from edgewise import find_nonfinite
from tests.core.diagnostics import assert_ok
from tests.core.digests import digest

EDITS = {
    "read": lambda frame: frame.sample(1)["loss"].sum(),
    "new row": lambda frame: frame.loc.__setitem__(2, [0.5, 3, "test"]),
    "new column": lambda frame: frame.insert(0, "seen", 1.0),
    "number": lambda frame: frame.loc.__setitem__((0, "loss"), 9.0),
    "string": lambda frame: frame.loc.__setitem__((0, "split"), "test"),
    "dropped column": lambda frame: frame.pop("step"),
    "index": lambda frame: setattr(frame, "index", [5, 6]),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_dataframe_is_restored_and_still_works(name):
    frame, plain = (
        pd.DataFrame({"loss": [1.0, 2.0], "step": [1, 2], "split": ["a", "b"]}) for _ in range(2)
    )

    def step(x):
        EDITS[name](frame)
        return x

    assert_ok(find_nonfinite(step, torch.ones(1)))
    pd.testing.assert_frame_equal(frame, plain)
    EDITS[name](frame), EDITS[name](plain)
    pd.testing.assert_frame_equal(frame, plain)


def test_save_pretrained_neither_overwrites_a_model_nor_leaves_a_new_one(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8, "num_attention_heads": 1}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    model.save_pretrained(tmp_path / "best")

    def step(x):
        model.norm.weight.data.add_(x)
        model.save_pretrained(tmp_path / "best")
        model.save_pretrained(tmp_path / "last")

    before = digest(None, tmp_path)
    assert_ok(find_nonfinite(step, torch.ones(1)))
    assert digest(None, tmp_path) == before
