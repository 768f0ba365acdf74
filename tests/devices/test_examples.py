"""Runs each example on the stand-in, which is quicker than building the whole site on it."""

import runpy
from pathlib import Path

import pytest

from edgewise_site import framework_state, placement

EXAMPLES = sorted((Path(__file__).parents[2] / "docs" / "examples").glob("plot_*.py"))


@pytest.mark.any_device
@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, tmp_path, monkeypatch):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    monkeypatch.chdir(tmp_path)
    with framework_state.restored():
        placement.require("gpu", runpy.run_path(str(path), run_name="__main__"))
    assert plt.get_fignums()
    plt.close("all")
