"""A site on which everything holds, built in unfriendly surroundings."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest

GUIDE = r"""
A formula, $\sqrt{x}$.

```{code-cell}
import sys
import jax.numpy as jnp
from edgewise import claim, raises

claim(f"Run by {sys.executable}.", jnp.ones(2).sum() == 2)
for n in (1, 2):
    claim(f"<script>alert({n})</script> *as written*", n > 0)
claim("Long ago.", lambda: 1 / n > 5, versions="numpy<1")
with raises(ValueError, "invalid literal"):
    int("x")
```

```{code-cell}
from ipykernel import get_connection_info

print("Reached by", get_connection_info(unpack=True)["transport"])
```
"""
LEAKING = """
    import warnings, jax, torch
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    plt.plot([1, 2])
    claim("In float64.", jax.numpy.ones(1).dtype == "float64")
"""
CLEAN = """
    import warnings, jax.numpy as jnp, torch
    from edgewise import raises
    plt.plot([1, 2])
    claim("JAX is as new.", (jnp.ones((2, 2)) + jnp.ones(2)).dtype == "float32")
    y = torch.ones(1, requires_grad=True) * 2
    claim("PyTorch is as new.", y.dtype == torch.float32 and y.is_cpu and y.requires_grad)
    with raises(UserWarning, "strict"):
        warnings.warn("strict")
    # sphinx_gallery_alt_text = 'A "line" & <b>no more</b>.'
"""


@pytest.fixture(scope="module")
def build(shared_site):
    shared_site.configure("sphinx_gallery_conf['within_subsection_order'] = 'FileNameSortKey'")
    shared_site.guide("guide", GUIDE)
    shared_site.example("plot_1_leaking", LEAKING)
    shared_site.example("plot_2_clean", CLEAN)
    stray = {"argv": ["false"], "display_name": "stray", "language": "python"}
    shared_site.write("stray/kernels/python3/kernel.json", json.dumps(stray))
    shared_site.write("stray/profile_default/startup/00.py", "import sys; sys.executable = 'other'")
    stray_folder = str(shared_site.root / "stray")
    build = shared_site.sphinx(
        *("-W", "-j", "2"),
        JUPYTER_PATH=stray_folder,
        JUPYTER_DATA_DIR=stray_folder,
        IPYTHONDIR=stray_folder,
    )
    assert build.status == 0, build.log
    return build


def texts(build, page):
    return [claim["text"] for claim in build.claims_on(page)]


def test_the_run_is_described(build):
    assert (build.run["device"], build.run["only"]) == ("cpu", None)
    assert build.run["device_name"]
    for name in ("jax", "torch"):
        assert build.run["versions"][name] == metadata.version(name)


def test_every_claim_of_a_cell_is_recorded_with_its_line(shared_site, build):
    claims = build.claims_on("guides/guide")
    assert [claim["status"] for claim in claims] == ["held", "held", "held", "not run", "held"]
    assert claims[3]["reason"].startswith("needs numpy<1, and this is numpy")
    lines = (shared_site.root / claims[3]["source"]).read_text().splitlines()
    assert "Long ago." in lines[claims[3]["line"] - 1]


def test_every_claim_has_its_own_anchor(build):
    ids = [claim["id"] for claim in build.run["claims"]]
    assert len(set(ids)) == len(ids) == 9
    for page, _, anchor in (claim_id.partition("#") for claim_id in ids):
        assert f'<div id="{anchor}" class="claim' in (build.site / f"{page}.html").read_text()


def test_claim_text_stays_text(build):
    page = (build.site / "guides/guide.html").read_text()
    assert "&lt;script&gt;alert(1)&lt;/script&gt; *as written*" in page
    assert "<script>alert" not in page
    assert "not run: needs numpy&lt;1" in page


def test_a_stray_kernelspec_does_not_swap_the_interpreter(build):
    assert texts(build, "guides/guide")[0] == f"Run by {sys.executable}."


def test_kernels_cannot_race_for_a_port(build):
    assert "Reached by ipc" in (build.site / "guides/guide.html").read_text()


def test_a_kernel_does_not_import_sphinx():
    code = "import sys, edgewise_site.kernel; sys.exit('sphinx' in sys.modules)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_an_example_does_not_inherit_the_settings_of_another(build):
    assert texts(build, "gallery/plot_2_clean")[:2] == ["JAX is as new.", "PyTorch is as new."]


def test_the_gallery_page_is_built_from_the_run_and_not_from_the_notebook(build):
    assert "sphx_glr_plot_2_clean_001.png" in (build.site / "gallery/plot_2_clean.html").read_text()


@pytest.mark.parametrize("name", ["plot_2_clean", "index"])
def test_a_figure_and_its_thumbnail_have_the_alt_text_of_their_example(build, name):
    page = build.page(f"gallery/{name}")
    assert page.select_one("img[src*=plot_2_clean]")["alt"] == 'A "line" & <b>no more</b>.'


def test_pages_load_nothing_from_another_host(build):
    assert "<msqrt>" in (build.site / "guides/guide.html").read_text()
    for page in build.site.rglob("*.html"):
        assert not re.findall(r'<(?:script|link|img)[^>]+="(?:https?:)?//', page.read_text())
