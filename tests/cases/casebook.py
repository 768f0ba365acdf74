"""Small programs with known answers. The answers are model-labelled, and confirmed by running."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

_CASES = []


class Pair(NamedTuple):
    reference: Callable
    candidate: Callable
    args: tuple
    candidate_args: tuple | None = None


@dataclass(frozen=True)
class Case:
    # Returns a function and its arguments, or a Pair.
    build: Callable
    framework: str
    truth: str
    # A public report of a fault of this kind.
    source: str = ""
    x64: bool = False
    # For gradients.
    kind: str = ""
    culprit: object = ()
    order: int = 1
    mode: str = "reverse"
    # For promotions.
    before: str = ""
    after: str = ""
    needs_cpu: bool = False
    # For NaNs.
    grad: bool = True
    # For prints.
    mechanism: str = ""
    # For pairs: the weight that the report must name.
    path: str = ""

    @property
    def name(self):
        return f"{self.framework}-{self.build.__name__}"

    @property
    def culprits(self):
        return set(self.culprit) if isinstance(self.culprit, tuple) else {self.culprit}


def marked_lines(function):
    """The file and line of each mark in the source of `function`."""
    lines, first = inspect.getsourcelines(function)
    mark = "# <-" + " here"
    return [(inspect.getfile(function), first + i) for i, line in enumerate(lines) if mark in line]


def case(framework, truth, **facts):
    def register(build):
        _CASES.append(Case(build, framework, truth, **facts))
        return build

    return register


def cases_about(topic, frameworks=("torch", "jax")):
    modules = [import_module(f"tests.cases.{topic}_{name}").__name__ for name in frameworks]
    return [case for case in _CASES if case.build.__module__ in modules]
