"""The conditions that CUDA kernels assert, tested before the kernel runs.

Each function gets an op's arguments by name, and says what is wrong with them, if anything.
Shapes and dtypes are left to PyTorch, which checks those on the host.
"""

import math
from typing import Any

import torch
from torch import Tensor


def _outside(name: str, values: Any, low: float, high: float) -> str | None:
    """Both ends are allowed, and a NaN is not."""
    if not isinstance(values, Tensor) or not values.numel() or values.is_complex():
        return None
    for value in torch.stack(values.aminmax()).tolist():
        if not low <= value <= high:
            return f"{name} must be between {low} and {high}, got {value}"
    return None


def probabilities(arguments: dict[str, Any]) -> str | None:
    # In place, bernoulli only overwrites `self`. Its probabilities are then in `p`.
    names = ["p"] if "p" in arguments else ["self", "target"]
    problems = (_outside("every probability", arguments.get(name), 0, 1) for name in names)
    return next(filter(None, problems), None)


def distribution(arguments: dict[str, Any]) -> str | None:
    weights = arguments["self"]
    if not weights.is_floating_point() or not weights.numel():
        return None
    if _outside("", weights, 0, torch.finfo(weights.dtype).max):
        return "probability tensor contains either `inf`, `nan` or element < 0"
    return None if weights.amax(-1).all() else "the probabilities of one row are all zero"


def rates(arguments: dict[str, Any]) -> str | None:
    return _outside("every rate", arguments["self"], 0, math.inf)


def _index_into(size: int, index: Any, may_be_negative: bool) -> str | None:
    return _outside("every index", index, -size if may_be_negative else 0, size - 1)


def indices(arguments: dict[str, Any]) -> str | None:
    sizes = iter(arguments["self"].shape)
    for index in arguments["indices"]:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            # A mask stands for as many dimensions as it has.
            for _ in range(index.ndim):
                next(sizes, None)
        elif (size := next(sizes, None)) and (problem := _index_into(size, index, True)):
            return problem
    return None


def index_along_dim(arguments: dict[str, Any], may_be_negative: bool = False) -> str | None:
    size = torch.atleast_1d(arguments["self"]).size(arguments["dim"])
    return _index_into(size, arguments["index"], may_be_negative)


def signed_index_along_dim(arguments: dict[str, Any]) -> str | None:
    return index_along_dim(arguments, may_be_negative=True)


def flat_index(arguments: dict[str, Any]) -> str | None:
    return _index_into(arguments["self"].numel(), arguments["index"], True)


def rows(arguments: dict[str, Any]) -> str | None:
    table = arguments["weight" if "weight" in arguments else "self"]
    return _index_into(len(table), arguments["indices"], False)


def unpooled_places(arguments: dict[str, Any]) -> str | None:
    return _index_into(math.prod(arguments["output_size"]), arguments["indices"], False)


def enough_source(arguments: dict[str, Any]) -> str | None:
    shape = torch.broadcast_shapes(arguments["self"].shape, arguments["mask"].shape)
    needed, given = int(arguments["mask"].expand(shape).sum()), arguments["source"].numel()
    if needed > given:
        return f"the mask selects {needed} elements, and the source has {given}"
    return None


def repeats(arguments: dict[str, Any]) -> str | None:
    counts, total = arguments["repeats"], arguments.get("output_size")
    if total is not None and isinstance(counts, Tensor) and int(counts.sum()) != total:
        return f"the repeats add up to {int(counts.sum())}, and output_size is {total}"
    return _outside("every repeat", counts, 0, math.inf)


def group_offsets(arguments: dict[str, Any]) -> str | None:
    if (offsets := arguments.get("offs")) is None:
        return None
    left, right = arguments["self"], arguments["mat2"]
    # The groups divide the rows of a matrix on the left, or the columns of one on the right.
    size = right.shape[-1] if left.ndim == 3 else left.shape[0 if right.ndim == 3 else 1]
    lengths = offsets.diff(prepend=offsets.new_zeros(1))
    return _outside("every offset", offsets, 0, size) or _outside("every length", lengths, 0, size)


def classes(arguments: dict[str, Any]) -> str | None:
    scores, target = torch.atleast_1d(arguments["self"]), arguments["target"]
    if "ignore_index" in arguments:
        target = target.masked_fill(target.long() == arguments["ignore_index"], 0)
    return _outside("every target", target, 0, scores.shape[min(1, scores.ndim - 1)] - 1)


def label_sets(arguments: dict[str, Any]) -> str | None:
    """A target of -1 ends the labels of an example."""
    scores = torch.atleast_1d(arguments["self"])
    return _outside("every target", arguments["target"], -1, scores.shape[-1] - 1)


def condition(arguments: dict[str, Any]) -> str | None:
    return None if arguments["self"].all() else arguments.get("assert_msg", "the assertion failed")
