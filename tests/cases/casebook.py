"""Small programs with known answers. The answers are model-labelled, and confirmed by running."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

CASES = []


@dataclass(frozen=True)
class Case:
    # Returns a function and its arguments.
    build: Callable
    framework: str
    truth: str
    kind: str
    # A public report of a fault of this kind.
    source: str = ""
    culprit: object = ()
    order: int = 1
    mode: str = "reverse"
    x64: bool = False

    @property
    def name(self):
        return f"{self.framework}-{self.build.__name__}"

    @property
    def culprits(self):
        return set(self.culprit) if isinstance(self.culprit, tuple) else {self.culprit}


def case(framework, truth, **facts):
    def register(build):
        CASES.append(Case(build, framework, truth, **facts))
        return build

    return register


def gradient_cases():
    for framework in ("torch", "jax"):
        import_module(f"tests.cases.grad_{framework}")
    return CASES
