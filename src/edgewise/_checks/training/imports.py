"""Calls a function once a package has been imported, without importing it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, package: str, then: Callable[[str], None]) -> None:
        self._package, self._then = package, then

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name != self._package:
            return None
        others = (finder.find_spec(name, *args) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is None or (loader := spec.loader) is None:
            return spec

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            if self in sys.meta_path:
                self._then(name)

        loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


@contextmanager
def after_import(package: str, then: Callable[[str], None]) -> Iterator[None]:
    finder = _Finder(package, then)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
