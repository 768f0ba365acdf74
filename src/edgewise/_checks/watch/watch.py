"""Wraps a step function, or hooks into a trainer, so that each step is saved and tested."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

from edgewise._checks.watch import trainers
from edgewise._checks.watch.steps import Finding, Sentry, Stop
from edgewise._checks.watch.verdict import judge
from edgewise._core.backend import Backend, backend_for, backend_named, framework_module
from edgewise._core.call import Call
from edgewise._core.iterators import END, Drawn, recorded
from edgewise._core.journal import is_diagnosing
from edgewise._core.objects import traits
from edgewise._core.places import roots

Watched = TypeVar("Watched")


def watch(step: Watched, /, *, framework: str | None = None) -> Watched:
    """Stop a run at its first step that is not finite, and say which line made it so.

    Each step's loss, gradients and new weights are tested, and a healthy run is not changed. A bad
    step is undone and replayed as by `find_nonfinite`, and a `NonfiniteError` is raised. If you
    catch it and go on, it is as if that batch had never come.

    Args:
        step: A function that takes one training step, in either framework. It may be compiled,
            and may donate its arguments. Or a ``Trainer`` of transformers or of Lightning.
        framework: ``"jax"`` or ``"torch"``, for when the step and its arguments do not show it.

    Returns:
        A function with the same arguments and results, or the trainer itself.

    >>> import torch
    >>> from edgewise import NonfiniteError, watch
    >>> model = torch.nn.Linear(2, 2, bias=False)
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> @watch
    ... def step(x):
    ...     optimizer.zero_grad()
    ...     model(x).square().sum().sqrt().backward()
    ...     optimizer.step()
    >>> for x in [torch.ones(2), torch.zeros(2), torch.ones(2)]:
    ...     try:
    ...         step(x)
    ...     except NonfiniteError as error:
    ...         print(error.step, error.report.origin.op, error.arguments[0].tolist())
    1 sqrt [0.0, 0.0]
    >>> model.weight.isfinite().all().item()
    True
    """
    backend = None if framework is None else backend_named(framework)
    if attach := trainers.adapter_for(step):
        if framework == "jax":
            raise ValueError("framework must be 'torch' or None for a Trainer, got 'jax'")
        attach(step, judge)
        return step
    if not callable(step) or isinstance(step, type):
        got = f"the class {step.__name__}" if isinstance(step, type) else type(step).__name__
        raise TypeError(
            f"step must be a function, or a Trainer of transformers or Lightning, got {got}"
        )
    # `watch(model)`, with its result dropped as for a trainer, would look at nothing.
    if hasattr(type(step), "train") and hasattr(type(step), "eval"):
        raise TypeError(
            f"watch takes a training step or a Trainer, not a model: got {type(step).__name__}. "
            "If calling it takes a whole step, watch its `__call__`"
        )
    return cast(Watched, _watched(step, backend))


def _watched(fn: Callable[..., Any], backend: Backend | None) -> Callable[..., Any]:
    run = _Run(backend)

    @wraps(fn, updated=())
    def watched(*args: Any, **kwargs: Any) -> Any:
        # A diagnostic that is given the watched step wants to see it go bad.
        if is_diagnosing():
            return fn(*args, **kwargs)
        return run.take_step(Call(fn, args, kwargs, None))

    return watched


class _Run:
    def __init__(self, backend: Backend | None) -> None:
        self._backend, self._steps, self._has_looked = backend, 0, False
        self._sentry: Sentry | None = None

    def take_step(self, given: Call) -> Any:
        backend = self._backend = self._backend or backend_for(given, None)
        sentry = self._sentry = (
            self._sentry or framework_module(__package__, backend, "steps").sentry()
        )

        def draw(iterator: Any) -> Drawn:
            return next(iterator, END), step.generators()

        def replayable(item: Any) -> Any:
            kind: type = type(item)
            return recorded(item, draw) if traits(kind).is_iterator else item

        args = tuple(map(replayable, given.args))
        call = replace(given, args=args, kwargs={k: replayable(x) for k, x in given.kwargs.items()})
        step = sentry.begin(roots(call))
        try:
            result = step.run(call)
            finding = step.finish(result)
        except Stop:
            result, finding = None, Finding.BAD
        if finding:
            judge(backend, step, finding, call, self._steps)
        self._steps += 1
        self._has_looked |= step.has_looked
        if self._steps == _WARM_UP and not self._has_looked:
            warnings.warn(_NOTHING_TO_TEST, stacklevel=3)
        return result


# The first steps may only fill a buffer.
_WARM_UP = 10
_NOTHING_TO_TEST = (
    f"watch has found nothing to test in {_WARM_UP} steps: they made no backward pass, and neither "
    "returned nor stored a floating-point value. Return the loss, or the new state"
)
