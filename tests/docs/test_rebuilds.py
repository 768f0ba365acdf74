"""Second builds, partial builds and devices."""

import os
import subprocess
import sys

from tests.docs.conftest import cell

CHECK = "from edgewise.answer import VALUE\nclaim(f'It is {VALUE}.', VALUE == 1)  # HERE"
GUIDE = cell(f"from edgewise import claim\n{CHECK}")


def test_a_change_to_the_library_fails_every_later_build(site):
    site.use_no_framework()
    site.guide("guide", GUIDE)
    site.example("plot_example", f"plt.plot([1, 2])\n{CHECK}")
    site.write("src/edgewise/answer.py", "VALUE = 1")
    assert len(site.sphinx().run["claims"]) == 2

    site.write("src/edgewise/answer.py", "VALUE = 20")
    for build in (site.sphinx(), site.sphinx()):
        for path in ("docs/guides/guide.md", "docs/examples/plot_example.py"):
            assert "It is 20." in build.error_at(path, site.marked_line(path))


def test_only_runs_one_page_with_the_same_checks(site):
    site.guide("guide", GUIDE + "See [the other](other.md).")
    site.guide("other", GUIDE.replace("== 1", "== 2"))
    site.example("plot_broken", "1 / 0")
    site.write("src/edgewise/answer.py", "VALUE = 1")

    build = site.only("guide")
    assert build.status == 0, build.log
    assert build.run["only"] == "guide"
    assert [claim["page"] for claim in build.run["claims"]] == ["guides/guide"]
    path = "docs/guides/other.md"
    assert "false claim" in site.only("other").error_at(path, site.marked_line(path))


def test_only_lists_the_names_that_exist(site):
    site.guide("guide", GUIDE)
    build = site.only("giude")
    assert build.status != 0
    assert "choose from 'guide'" in build.log or "choose from guide" in build.log


def test_a_gpu_build_does_not_fall_back(site):
    site.guide("guide", GUIDE)
    build = site.only("guide", "--device", "gpu", CUDA_VISIBLE_DEVICES="")
    assert build.status != 0
    assert "JAX has no GPU" in build.log
    assert "PyTorch has no GPU" in build.log
    assert "Executing" not in build.log


def test_nox_stops_before_installing_when_there_is_no_gpu(tmp_path, pytestconfig):
    result = subprocess.run(
        [sys.executable, "-m", "nox", "--envdir", tmp_path, "-s", "docs", "--", "--device", "gpu"],
        cwd=pytestconfig.rootpath,
        env={**os.environ, "PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert "needs an NVIDIA GPU" in result.stderr
    assert "install" not in result.stderr.replace(str(tmp_path), "")
