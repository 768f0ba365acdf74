"""Python imports this as it starts. It sets the stand-in up when a framework is imported."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path

from tests import standin


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        # ATen looks for CUDA's hooks only once, so ours must be there before it does.
        standin.native()
        super().exec_module(module)
        import_module("tests.standin.pytorch")


class JaxLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        import_module("tests.standin.disguised_jax")


class KernelLoader(SourceFileLoader):
    """On a GPU this code is part of PyTorch, so a diagnostic must not take it for the user's."""

    def get_code(self, name):
        within_torch = Path(sys.modules["torch"].__file__).with_name(f"{name}.py")
        return compile(self.get_source(name), str(within_torch), "exec")


class Finder:
    def find_spec(self, name, path=None, target=None):
        loader = {"torch": TorchLoader, "jax": JaxLoader}.get(name)
        if name.startswith("tests.standin.pytorch"):
            loader = KernelLoader
        spec = loader and PathFinder.find_spec(name, path)
        if spec:
            spec.loader = loader(name, spec.origin)
        return spec


if standin.is_active():
    sys.meta_path.insert(0, Finder())
