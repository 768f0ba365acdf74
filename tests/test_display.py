import pytest

from edgewise import show_source, show_table
from edgewise._core.notebook import redirected


def fenced():
    """Left out.

    All of it.
    """

    return "```"


def test_source_loses_its_docstring_and_stays_inside_its_fence():
    shown = []
    with redirected(shown.append):
        show_source(fenced)
    assert shown[0].data["text/markdown"] == '``````python\ndef fenced():\n    return "```"\n``````'


def test_table_cells_stay_text():
    shown = []
    with redirected(shown.append):
        show_table(["<b>"], [["`a<b`"]])
    assert "<th>&lt;b&gt;</th>" in shown[0].data["text/html"]
    assert "<td><code>a&lt;b</code></td>" in shown[0].data["text/html"]


def test_a_ragged_table_is_refused():
    with pytest.raises(ValueError, match="row 1 has 1 cells, but the header has 2"):
        show_table(["a", "b"], [[1, 2], [3]])
