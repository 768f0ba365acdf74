"""What a diagnostic leaves behind when the process ends."""

import subprocess
import sys

PROGRAM = """
import atexit, gc, weakref

# It is registered first, and so runs last.
atexit.register(lambda: (gc.collect(), print("held" if code() else "freed")))

import torch
import edgewise

scope = {}
exec(compile("def lossy(x):\\n    return x.exp() - 1", "model.py", "exec"), scope)
code = weakref.ref(scope["lossy"].__code__)
assert edgewise.find_precision_loss(scope.pop("lossy"), torch.tensor([1e-6])).culprits
"""


def test_no_cache_keeps_the_users_code_until_modules_are_torn_down():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).strip() == "freed"
