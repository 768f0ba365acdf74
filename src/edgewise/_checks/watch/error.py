"""What a watched run raises."""

from collections.abc import Mapping
from typing import Any

from edgewise._checks.nonfinite.report import NonfiniteReport


class NonfiniteError(FloatingPointError):
    """A watched step was not finite. It has been undone, unless the report's notes say otherwise.

    Attributes:
        report: The `NonfiniteReport` of its replay.
        step: How many steps came before it: calls of a function that returned, or a trainer's
            optimizer steps.
        arguments: The positional arguments of the bad call, usable even if they were donated.
            For a trainer, the batches of that step.
        keywords: The keyword arguments of the bad call.
    """

    def __init__(
        self,
        message: str,
        report: NonfiniteReport,
        step: int,
        arguments: tuple[Any, ...],
        keywords: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.report, self.step = report, step
        self.arguments, self.keywords = arguments, dict(keywords or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self.report, self.step, self.arguments), vars(self)
