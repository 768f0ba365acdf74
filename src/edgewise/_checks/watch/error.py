"""What a watched run raises."""

from collections.abc import Iterable, Mapping
from typing import Any

from edgewise._checks.nonfinite.report import NonfiniteReport
from edgewise._checks.watch.rows import rows_in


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

    def find_rows(self, dataset: Iterable[Any]) -> list[int]:
        """The indices of the dataset's rows that were in the bad step.

        If some examples of the batch hold a NaN or an infinity, only those are looked for. Rows are
        matched by their values, with any padding ignored. So a row is not found if augmentation
        or masking has changed it, and every copy of a duplicate is found.

        Args:
            dataset: It is read once, from start to end. A row is an array, or a tuple or a
                mapping of arrays, lists of numbers and numbers.
        """
        return rows_in(dataset, [*self.arguments, *self.keywords.values()])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self.report, self.step, self.arguments), vars(self)
