import subprocess
import sys

import pytest


def run_python(code, pytestconfig):
    source = pytestconfig.rootpath / "src"
    return subprocess.run([sys.executable, "-c", code], cwd=source, capture_output=True, text=True)


def test_claims_need_no_framework_and_no_site_tools(pytestconfig):
    code = (
        "import sys, edgewise; edgewise.claim('Ran.', True, device='cpu');"
        "print(sorted({'jax', 'torch', 'sphinx', 'IPython'} & set(sys.modules)))"
    )
    assert run_python(code, pytestconfig).stdout == "Ran.\n[]\n"


@pytest.mark.parametrize(("present", "absent"), [("jax", "torch"), ("torch", "jax")])
def test_recipes_need_only_their_own_framework(pytestconfig, present, absent):
    code = f"import sys; sys.modules['{absent}'] = None; import edgewise.recipes.{present}"
    result = run_python(code, pytestconfig)
    assert result.returncode == 0, result.stderr
