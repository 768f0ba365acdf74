"""Each way in which a false page could pass. HERE marks the line that the build must name."""

import pytest

from tests.docs.conftest import cell, needing, tagged

START = cell("from edgewise import claim, raises\nx = 2\nclaim('Two.', x == 2)")
GUIDES = {
    "false_claim": (
        tagged("remove-input", "y = 3\nclaim(  # HERE\n    f'It is {y}.',\n    y == x,\n)"),
        "false claim: It is 3.\n  check: y == x\n  seen: y = 3\n  seen: x = 2",
    ),
    "false_within_limits": (
        cell("claim('Three.', x == 3, versions='numpy>=2')  # HERE"),
        "false claim: Three.",
    ),
    "exception": (cell("def f():\n    1 / 0  # HERE") + cell("f()"), "ZeroDivisionError"),
    # Guides start in the order of their names, so the others run while this one waits.
    "awaits_a_timeout": (cell("import time  # HERE\ntime.sleep(600)"), "timed out"),
    "exit": (cell("raise SystemExit(0)  # HERE"), "SystemExit"),
    "raises_another": (cell("with raises(KeyError, 'a'):  # HERE\n    1 / 0"), "ZeroDivision"),
    "raises_tag": (
        tagged("raises-exception", "1 / 0  # HERE"),
        "['raises-exception'] is not allowed",
    ),
    "skip_tag": (tagged("skip-execution", "1 / 0  # HERE"), "['skip-execution'] is not allowed"),
    "stderr_tag": (tagged("remove-stderr", "x  # HERE"), "['remove-stderr'] is not allowed"),
    "cell_option": (cell("x  # HERE", ":mystnb: {output_stderr: remove}\n"), "is not allowed"),
    "hidden_warning": (
        tagged("remove-cell", "import warnings\nwarnings.warn('old', DeprecationWarning)  # HERE"),
        "DeprecationWarning: old",
    ),
    "hidden_stderr": (
        tagged("remove-cell", "import sys  # HERE\nprint('oh', file=sys.stderr)"),
        "wrote to stderr: oh",
    ),
    "trailing_hidden_cell": (tagged("remove-cell", "assert x == 3  # HERE"), "AssertionError"),
    "hidden_claim": (tagged("remove-cell", "claim('Two.', x == 2)  # HERE"), "must be visible"),
    "shell": (cell("x\n!false  # HERE"), "must be plain Python"),
    "magic": (cell("%%capture  # HERE\n1 / 0"), "must be plain Python"),
    "python_fence": ("```python HERE\n1 / 0\n```", "would not run"),
    "bare_fence": ("Text.\n\n    1 / 0  # HERE", "would not run"),
    "nested_fence": (":::{note}\n```py HERE\n1 / 0\n```\n:::", "would not run"),
    "dead_claim": (cell("if x > 5:\n    claim('Big.', x > 9)  # HERE"), "never ran"),
    "caught_claim": (
        cell("try:\n    claim('Big.', x > 9)  # HERE\nexcept AssertionError:\n    pass"),
        "never ran",
    ),
    "constant_claim": (cell("claim('Anything.', 1 == 1)  # HERE"), "cannot fail"),
    "dead_kernel": (cell("import os  # HERE\nos._exit(0)"), "Kernel died"),
    "hidden_name": (tagged("remove-input", "y = 3") + cell("x + y  # HERE"), "`y` comes from a"),
    "hidden_name_that_is_a_parameter_too": (
        cell("def f(y):\n    return y") + tagged("remove-input", "y = 3") + cell("f(y)  # HERE"),
        "`y` comes from a",
    ),
    "name_changed_in_hiding": (
        cell("def f():\n    return x") + tagged("remove-input", "x = 3") + cell("z = f()  # HERE"),
        "`x` comes from a",
    ),
    "bare_value": (cell("y = x + 1\ny  # HERE"), "`print` the value"),
    "no_alt_text": (
        cell("from IPython.display import SVG  # HERE\ndisplay(SVG('<svg></svg>'))"),
        "needs alt text",
    ),
    "other_device": (
        cell("import torch  # HERE\nresults = {'w': [torch.ones(1, device='meta')]}"),
        "this run is on the cpu, but `results` is on meta",
    ),
    "bad_tex": (r"HERE is $\nosuchcommand{x}$.", "invalid TeX"),
}
MANY_ERRORS = """
```{code-cell}
from edgewise import claim, raises

n = 1
claim("First.", n == 2)
claim("True.", n == 1)
with raises(ValueError, "never"):
    int("1")
```

```{code-cell}
for m in (2,):
    claim("In a loop.", m == n)
n / 0
```
"""
FRONT_MATTER = {
    "allow_errors": "execution: {allow_errors: true}",
    "execution_off": "mystnb: {execution_mode: 'off'}",
    "other_kernel": "kernelspec: {name: other}",
    "missing_package": needing("[rare-package]"),
}
FINE = "plt.plot([1, 2])\nx = 2\nclaim('Two.', x == 2)\n"
EXAMPLES = {
    "plot_false": (FINE + "claim('Three.', x == 3)  # HERE", "check: x == 3\n  seen: x = 2"),
    "not_named_plot": (FINE + "1 / 0  # HERE", "ZeroDivisionError"),
    "__init__": (FINE + "1 / 0  # HERE", "ZeroDivisionError"),
    "plot_warning": (FINE + "import warnings\nwarnings.warn('old')  # HERE", "UserWarning: old"),
    "plot_dead_claim": (FINE + "def unused():\n    claim('Big.', x > 9)  # HERE", "never ran"),
    "plot_other_device": (
        FINE + "# %%\nimport torch  # HERE\ntorch.set_default_device('meta')",
        "this run is on the cpu, but a new array is on meta",
    ),
    "plot_prose_code": (FINE + "# %%\n# >>> 1 / 0  # HERE", "would not run"),
}


@pytest.fixture(scope="module")
def build(shared_site):
    shared_site.configure("nb_execution_timeout = 30")
    shared_site.write("pyproject.toml", "[dependency-groups]\ndocs = ['rare-package']\n")
    for name, (body, _) in GUIDES.items():
        shared_site.guide(name, START + body)
    for name, front_matter in FRONT_MATTER.items():
        shared_site.guide(name, START + cell("1 / 0"), front_matter)
    for name, (code, _) in EXAMPLES.items():
        shared_site.example(name, code)
    shared_site.guide("many_errors", MANY_ERRORS)
    shared_site.write("records/cut.json", '{"format": 1, "device": "c')
    shared_site.guide("no_claim", cell("print(1 + 1)"))
    shared_site.example("plot_no_claim", "plt.plot([1, 2])")
    shared_site.example("plot_no_figure", "x = 2\nclaim('Two.', x == 2)")
    shared_site.example("plot_no_alt_text", FINE + "# sphinx_gallery_alt_text = ''")
    shared_site.example("plot_no_framework", FINE + "import torch")
    shared_site.write("docs/examples/folder/plot_unlisted.py", '"""\nTitle\n=====\n"""\n1 / 0')
    return shared_site.sphinx()


@pytest.mark.parametrize("name", GUIDES)
def test_a_false_guide_fails_at_its_line(shared_site, build, name):
    path = f"docs/guides/{name}.md"
    assert GUIDES[name][1] in build.error_at(path, shared_site.marked_line(path))


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_false_example_fails_at_its_line(shared_site, build, name):
    path = f"docs/examples/{name}.py"
    assert EXAMPLES[name][1] in build.error_at(path, shared_site.marked_line(path))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("guides/allow_errors.md", "['execution'] is not allowed"),
        ("guides/execution_off.md", "['mystnb'] is not allowed"),
        ("guides/other_kernel.md", "must be named python3"),
        ("guides/missing_package.md", "needs rare-package, which this build does not have"),
        ("guides/no_claim.md", "makes no claim"),
        ("examples/plot_no_claim.py", "makes no claim"),
        ("examples/plot_no_figure.py", "draws no figure"),
        ("examples/plot_no_alt_text.py", "needs alt text"),
        ("examples/folder/plot_unlisted.py", "did not run"),
        ("records/cut.json", "the record cut.json is damaged"),
    ],
)
def test_an_error_of_the_whole_page_is_named(build, name, message):
    assert message in build.error_at(name, 1)


def test_each_false_claim_is_at_its_line_and_so_is_what_then_stops_the_page(shared_site, build):
    lines = (shared_site.root / "docs/guides/many_errors.md").read_text().splitlines()
    expected = {
        '"First."': "false claim: First.\n  check: n == 2\n  seen: n = 1",
        "with raises": "nothing was raised",
        '"In a loop."': "false claim: In a loop.",
        "n / 0": "ZeroDivisionError",
    }
    for code, message in expected.items():
        line = next(number for number, text in enumerate(lines, 1) if code in text)
        assert message in build.error_at("many_errors.md", line)
    assert build.log.count("many_errors.md:") == len(expected)


def test_an_example_names_its_framework(build):
    assert "end it with (PyTorch)" in build.error_at("examples/plot_no_framework.py", 2)


def test_a_guide_that_is_not_a_notebook_fails(site):
    site.write("docs/guides/prose.md", "# Prose\n\nTrust me.\n")
    assert "nothing on this page ran" in site.sphinx().error_at("guides/prose.md", 1)


@pytest.mark.parametrize("call", ["sys.exit(0)", "os._exit(0)"])
def test_an_example_cannot_end_the_build_as_a_success(site, call):
    site.example("plot_exit", f"import os, sys\n{call}")
    build = site.only("plot_exit")
    assert build.status != 0
    assert "plot_exit.py" in build.log
    assert "before it was done" in build.log


def test_an_example_cannot_hang_the_build(site):
    site.configure("nb_execution_timeout = 5")
    site.example("plot_hang", "import time\ntime.sleep(600)  # HERE")
    build = site.only("plot_hang")
    assert build.status != 0
    assert f'plot_hang.py", line {site.marked_line("docs/examples/plot_hang.py")}' in build.log
