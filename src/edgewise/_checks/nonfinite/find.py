"""Runs a call as it is, and only if a result is not finite or it raises, follows it op by op."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from edgewise._checks.nonfinite.cures import cure
from edgewise._checks.nonfinite.follower import Follower
from edgewise._checks.nonfinite.report import NonfiniteReport, Origin
from edgewise._checks.nonfinite.tracker import BORN_HERE, Array, Result, Tracker, real
from edgewise._core.backend import Backend, backend_for
from edgewise._core.call import Call, Misuse, describe_call
from edgewise._core.location import definition
from edgewise._core.loss import Grad
from edgewise._core.outputs import collect
from edgewise._core.report import Unchecked, could_not_follow


def find_nonfinite(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] | None = None,
    grad: bool | Callable[[Any], Any] = False,
    kwargs: Mapping[str, Any] | None = None,
    framework: str | None = None,
) -> NonfiniteReport:
    """Find where the NaN or infinity in the results of ``fn(*args)`` was born.

    The results are what `fn` returns and what it changes, such as weights and optimizer state.
    Those changes are put back. If all of them are finite, `fn` runs only once.

    If `fn` raises, as a sampler or a solver may when it is given a NaN, its exception comes
    through. The report is then added to it, as ``.report`` and as a note under the traceback.

    Args:
        fn: A function, a model or a whole training step. It may be compiled.
        *args: Its arguments, which may be nested.
        argnums: With `grad`, differentiate only with respect to these positional arguments.
        grad: True to look at the gradient of the summed result too. If there are several
            results, a function that picks the loss from them.
        kwargs: Keyword arguments for `fn`.
        framework: ``"jax"`` or ``"torch"``, for when the arguments do not show it.

    >>> import jax.numpy as jnp
    >>> def root(x):
    ...     return jnp.where(x > 0, jnp.sqrt(x), 0.0)
    >>> x = jnp.array([4.0, -1.0])
    >>> find_nonfinite(root, x).ok
    True
    >>> origin = find_nonfinite(root, x, grad=True).origin
    >>> origin.phase, origin.op, origin.operands
    ('backward', 'sqrt', (-1.0,))
    """
    if not isinstance(grad, bool) and not callable(grad):
        raise TypeError(f"grad must be True, False or a function that picks the loss, got {grad!r}")
    if argnums is not None and grad is False:
        raise ValueError("argnums chooses what to differentiate, so it needs grad=True")
    call = describe_call(fn, args, kwargs, argnums)
    search = _Search(backend_for(call, framework), call, grad)
    try:
        plain, unchecked = search.run()
    except Exception as error:
        if isinstance(error, Misuse) or not search.journal.came_from_run(error):
            raise
        # A while loop has no gradient, but its value may be what is wrong.
        if report := search.without_gradient():
            return report[0]
        report = search.finished(search.explain_error(error), [])
        # The exception's class may allow no new attribute.
        vars(error)["report"] = report
        error.add_note(f"\n{report}")
        raise
    # A rank whose own results are finite must still make the second run with the others.
    is_bad = search.journal.on_any_rank(bool(plain))
    return search.finished(search.explain(plain) if is_bad else NonfiniteReport(), unchecked)


class _Search:
    def __init__(self, backend: Backend, call: Call, grad: Grad) -> None:
        self.backend, self.journal, self.grad = backend, backend.Journal(call), grad

    def run(self, follower: Follower | None = None) -> tuple[list[Result], list[Unchecked]]:
        """The outputs that are not finite, and what could not be opened."""
        journal, arrays = self.journal, self.backend.arrays
        with journal.undoing():
            if self.grad:
                outputs = self.backend.differentiate(journal, self.grad, follower)
            else:
                outputs = collect(journal, journal.execute(journal.invoke, follower))
            bad = [
                Result(
                    *(name, np.array(arrays.host(item)), arrays.dtype_of(item)),
                    follower.labels_of_output(item) if follower else BORN_HERE,
                    *(role, arrays.is_array(item)),
                )
                for name, (item, role, _) in outputs.named.items()
                if not arrays.is_finite(item)
            ]
            for loss in journal.losses if follower else ():
                follower.tracker.note_loss(follower.labels_of_output(loss))  # type: ignore[union-attr]
        return bad, outputs.unchecked

    def finished(self, report: NonfiniteReport, unchecked: list[Unchecked]) -> NonfiniteReport:
        notes = (*self.journal.notes, *report.notes)
        return replace(report, unchecked=(*report.unchecked, *unchecked), notes=notes)

    def without_gradient(self) -> list[NonfiniteReport]:
        if self.grad and not self.journal.communicates:
            forward = _Search(self.backend, replace(self.journal.call, argnums=None), False)
            forward.journal = self.journal
            with suppress(Exception):
                plain, unchecked = forward.run()
                if (report := forward.explain(plain) if plain else NonfiniteReport()).origin:
                    return [self.finished(report, unchecked)]
        return []

    def explain(self, plain: list[Result]) -> NonfiniteReport:
        follower = Follower(self.backend, self.journal)
        try:
            followed = {result.name: result for result in self.run(follower)[0]}
        except Exception as error:
            # fn has just run, so the finding stands, even if its origin cannot be had.
            reason = f"it is not finite, and {could_not_follow(error)}"
            return NonfiniteReport(unchecked=tuple(Unchecked(r.name, reason) for r in plain[:1]))
        masks, unexplained, unchecked = [], [], []
        for result in plain:
            twin = followed.get(result.name)
            if twin is None or twin.values.shape != result.values.shape:
                unexplained.append(result)
                continue
            # Op by op, other elements may be bad than those that the user sees.
            is_bad = ~np.isfinite(result.values)
            labels = np.broadcast_to(twin.labels, is_bad.shape)[is_bad & ~np.isfinite(twin.values)]
            if origin := _first_origin(follower.tracker, labels, result):
                return NonfiniteReport(origin)
            # As in `self.best = math.inf`.
            is_spelled_out = result.role == "state" and not result.is_array
            if (labels <= 1).any() and not (is_spelled_out and not np.isnan(result.values).any()):
                reason = (
                    "it is not finite, and was written where no operation could be seen, as by "
                    "NumPy or a kernel"
                )
                unchecked.append(Unchecked(result.name, reason))
            elif (result.values != twin.values)[is_bad].any():
                unexplained.append(result)
            else:
                masks.append(result.name)
        if unexplained:
            return self._not_repeated(unexplained[0])
        notes = [f"The infinities in {_listed(masks)} were put there on purpose."] if masks else []
        return NonfiniteReport(unchecked=tuple(unchecked), notes=tuple(notes))

    def _not_repeated(self, result: Result) -> NonfiniteReport:
        """The compiler is blamed only if it ran, and if nothing else differs between runs."""
        journal, again = self.journal, []
        if journal.is_compiled and not journal.captured_iterators and not journal.communicates:
            with suppress(Exception):
                again = [other.values.tobytes() for other in self.run()[0]]
        if result.values.tobytes() in again:
            return NonfiniteReport(_compiled_origin(journal.call, result), True)
        reason = (
            "it was not finite in the first run, but was in the next. fn may read something that "
            "cannot be put back, such as a captured iterator, a file or the clock"
        )
        return NonfiniteReport(unchecked=(Unchecked(result.name, reason),))

    def explain_error(self, error: Exception) -> NonfiniteReport:
        """Traces the last bad value that fn tested, or that an operation refused."""
        follower, name = Follower(self.backend, self.journal), type(error).__name__
        reason = f"it raises {name}, but not when it is run again"
        try:
            with self.journal.alone():
                self.run(follower)
        except Exception as again:
            reason = could_not_follow(again)
            # Compiled code wraps an error that comes out of a callback.
            if type(again) is type(error) or self.journal.is_compiled:
                refused = Result(f"the {name} that fn raises", np.zeros(()), "")
                if origin := _first_origin(follower.tracker, follower.tested, refused):
                    return NonfiniteReport(origin)
            if type(again) is type(error):
                reason = f"it raises {name}, and no NaN or infinity was seen to cause that"
        return NonfiniteReport(unchecked=(Unchecked("fn", reason),))


def _listed(names: list[str]) -> str:
    return (
        ", ".join(names) if len(names) < 5 else f"{', '.join(names[:3])} and {len(names) - 3} more"
    )


def _first_origin(tracker: Tracker, labels: Array, result: Result) -> Origin | None:
    # A fault of the forward pass goes first, since it spoils the gradient too.
    label = min(map(int, real(labels)), key=lambda label: (label % 2, label), default=None)
    return None if label is None else _origin(tracker, label, result)


def _origin(tracker: Tracker, label: int, result: Result) -> Origin:
    birth = tracker.births[label // 2]
    facts = {
        "value": birth.value,
        "dtype": birth.dtype,
        "index": birth.index,
        "reaches": result.name,
    }
    if birth.site is None:
        argnum, path = birth.place or (None, "")
        return Origin(phase="input", argnum=argnum, path=path, advice=cure(birth, "input"), **facts)  # type: ignore[arg-type]
    is_backward = (label % 2 or result.role == "gradient") and label // 2 not in tracker.in_a_loss
    line, *callers = birth.site.lines
    return Origin(
        phase="backward" if is_backward else "forward",
        filename=line.filename,
        lineno=line.lineno,
        op=birth.site.op,
        operands=birth.operands,
        is_elementwise=birth.is_pointwise,
        steps=birth.site.steps,
        module=birth.site.module,
        callers=tuple(callers),
        advice=cure(birth, "backward" if is_backward else "forward"),
        **facts,  # type: ignore[arg-type]
    )


def _compiled_origin(call: Call, result: Result) -> Origin:
    function = inspect.unwrap(call.fn)
    code = getattr(getattr(function, "forward", function), "__code__", None)
    line = definition(code.co_filename, code.co_firstlineno) if code else definition("<fn>", 0)
    index = tuple(map(int, np.argwhere(~np.isfinite(result.values))[0]))
    return Origin(
        phase="backward" if result.role == "gradient" else "forward",
        filename=line.filename,
        lineno=line.lineno,
        op="the compiled program",
        value=result.values[index].item(),
        dtype=result.dtype,
        index=index,
        reaches=result.name,
        advice=(
            "Op by op it is finite, so no one line is at fault. The compiler rounds differently, "
            "which can push a value over the edge of a domain, as when a difference that should "
            "be zero goes under a root. Clamp such operands."
        ),
    )
