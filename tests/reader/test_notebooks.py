"""Downloads every notebook, and runs it in an ordinary kernel, away from the site's extension."""

import re
import subprocess
import sys

import nbformat
import pytest

from edgewise._core.notebook import CLAIM_KEY
from tests.reader.built_site import PAGES_THAT_RAN, claims_of


@pytest.mark.parametrize("name", PAGES_THAT_RAN)
def test_a_notebook_makes_the_claims_of_its_page(download, name):
    path = download(name, ".ipynb")
    command = [sys.executable, "-m", "jupyter", "execute", "--inplace", path.name]
    result = subprocess.run(command, cwd=path.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    cells = nbformat.read(path, as_version=4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    made = [o.metadata[CLAIM_KEY] for o in outputs if CLAIM_KEY in o.get("metadata", ())]
    assert len(made) == len(claims_of(name))
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert not re.findall(r"\{\.?\w+\}(?:`|$)|```\{|:\w+:`|\.md[#)]", prose, re.MULTILINE)
