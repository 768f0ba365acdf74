"""Finds the examples of a batch in the dataset that they came from, by their values."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A collator may have cast the row to bfloat16, which keeps about two digits.
_CAST_ERROR = {"float16": 2**-10, "bfloat16": 2**-7}
_FLOAT32_ERROR = 2**-23

Field = tuple[NDArray[Any], float]


def rows_in(dataset: Iterable[Any], arguments: list[Any]) -> list[int]:
    batches = _batches_in(arguments)
    if not batches:
        raise ValueError("the step's arguments hold no batch of arrays to look for")
    bad_examples = [_nonfinite_examples(batch) for batch in batches]
    has_bad = any(chosen.any() for chosen in bad_examples)
    wanted = [
        [(values[chosen] if has_bad else values, error) for values, error in batch]
        for batch, chosen in zip(batches, bad_examples, strict=True)
    ]
    return [index for index, row in enumerate(_rows_of(dataset)) if _is_among(row, wanted)]


def _rows_of(dataset: Any) -> Iterable[Any]:
    """A dataset that takes any index, and raises no IndexError, would be iterated for ever."""
    if hasattr(dataset, "__iter__") or not hasattr(dataset, "__len__"):
        yield from dataset
    else:
        yield from (dataset[index] for index in range(len(dataset)))


def _batches_in(arguments: list[Any]) -> list[list[Field]]:
    """Each field has one line for each example. Bare arrays of one length are one batch."""
    batches: dict[object, list[Field]] = {}
    for position, argument in enumerate(arguments):
        is_bare = hasattr(argument, "shape")
        for values, error in _fields_of(argument):
            if values.ndim and values.size:
                key = None if is_bare else position, len(values)
                batches.setdefault(key, []).append((values.reshape(len(values), -1), error))
    return list(batches.values())


def _fields_of(value: Any) -> Iterator[Field]:
    """Its numbers in float64, each with the relative error of the dtype that they had."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        error = _CAST_ERROR.get(str(value.dtype).removeprefix("torch."), _FLOAT32_ERROR)
        # Strings and random keys are no numbers.
        with suppress(TypeError, ValueError):
            on_host = value.detach().cpu().double() if hasattr(value, "detach") else value
            yield np.asarray(on_host, np.float64), error
    elif isinstance(value, int | float) or (
        isinstance(value, list) and value and all(isinstance(x, int | float) for x in value)
    ):
        yield np.asarray(value, np.float64), _FLOAT32_ERROR
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _fields_of(part)


def _nonfinite_examples(batch: list[Field]) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = np.any([~np.isfinite(values).all(1) for values, _ in batch], 0)
    return found


def _is_among(row: Any, batches: list[list[Field]]) -> bool:
    """By its most varied field, since a label or an attention mask is the same in many rows."""
    fields = [values.ravel() for values, _ in _fields_of(row) if values.size]
    if not fields:
        return False
    own = max(fields, key=lambda values: len(np.unique(values)))
    return any(
        # The padding may be on either side.
        np.isclose(part, own, rtol=error, atol=0, equal_nan=True).all(1).any()
        for batch in batches
        for values, error in batch
        if values.shape[1] >= len(own)
        for part in (values[:, : len(own)], values[:, -len(own) :])
    )
