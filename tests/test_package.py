import ast
import graphlib
import subprocess
import sys

import pytest

import edgewise


def run_python(code, pytestconfig):
    source = pytestconfig.rootpath / "src"
    return subprocess.run([sys.executable, "-c", code], cwd=source, capture_output=True, text=True)


def test_claims_load_nothing_heavy(pytestconfig):
    code = (
        "import sys, edgewise; edgewise.claim('Ran.', True, device='cpu');"
        "print(sorted({'jax', 'torch', 'numpy', 'sphinx', 'IPython'} & set(sys.modules)))"
    )
    assert run_python(code, pytestconfig).stdout == "Ran.\n[]\n"


@pytest.mark.parametrize(("present", "absent"), [("jax", "torch"), ("torch", "jax")])
def test_recipes_need_only_their_own_framework(pytestconfig, present, absent):
    code = f"import sys; sys.modules['{absent}'] = None; import edgewise.recipes.{present}"
    result = run_python(code, pytestconfig)
    assert result.returncode == 0, result.stderr


def test_every_public_name_is_available_and_no_other():
    assert [getattr(edgewise, name).__name__ for name in edgewise.__all__] == edgewise.__all__
    assert set(edgewise.__all__) <= set(dir(edgewise))
    with pytest.raises(AttributeError, match="'check_grads'"):
        edgewise.check_grads  # noqa: B018


def test_there_is_no_import_cycle(pytestconfig):
    """Imports that are only for a type checker count too."""
    source = pytestconfig.rootpath / "src"
    files = {
        ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): path
        for path in source.rglob("*.py")
    }
    imports = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                inner = f"{node.module}.{alias.name}"
                imports[module] |= {inner if inner in files else node.module} & files.keys()
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(files) > 100
