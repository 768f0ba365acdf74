"""Matches the results of a functional step with the arguments whose place they will take."""

import re
from typing import Any

import numpy as np

from edgewise._core.objects import ATOMS

# The numbers in a value, by their paths.
Numbers = dict[str, Any]


def replaced_arguments(
    results: Numbers, arguments: list[Numbers], fed_back: set[int], stores_state: bool
) -> Numbers:
    """By the path of a returned number, the number of an argument that it replaces.

    A part of the results replaces an argument, or a part of one, if it has all of its paths and
    shapes. `fed_back` has the ids of the last step's results, which settle what is state.
    """
    candidates = [*arguments, *(part for x in arguments for part in _by_first_step(x).values())]
    known = [x for x in candidates if not fed_back.isdisjoint(map(id, x.values()))]
    matches: Numbers = {}
    taken: set[int] = set()

    def is_plausible(candidate: Numbers) -> bool:
        """A bare array may just be a batch that has the shape of a prediction or a metric."""
        if known or len(candidate) > 1:
            return True
        if not any(map(np.ndim, candidate.values())):
            # One scalar is like any other: a loss must not be taken for the next learning rate.
            return not any(np.ndim(number) for x in arguments for number in x.values())
        position = next((i for i, x in enumerate(arguments) if x is candidate), 0)
        follows_state = not position or not taken.isdisjoint(_array_ids(arguments[position - 1]))
        return follows_state or not (matches or stores_state)

    layouts = [(_layout(x), x) for x in known or candidates if x]
    parts = [("", results)]
    for prefix, part in parts:
        layout = _layout(part)
        # Positions in a tuple say too little for anything but an exact match.
        has_names = not any(re.match(r"\[\d", path) for path in layout)
        for own, candidate in layouts:
            fits = own == layout or (has_names and own.items() <= layout.items())
            if fits and taken.isdisjoint(_array_ids(candidate)) and is_plausible(candidate):
                matches |= {prefix + path: old for path, old in candidate.items()}
                taken.update(_array_ids(candidate))
                break
        rest = {path: number for path, number in part.items() if prefix + path not in matches}
        parts += [(prefix + step, inner) for step, inner in _by_first_step(rest).items()]
    return matches


def _layout(numbers: Numbers) -> dict[str, tuple[int, ...]]:
    return {path: tuple(np.shape(number)) for path, number in numbers.items()}


def _by_first_step(numbers: Numbers) -> dict[str, Numbers]:
    parts: dict[str, Numbers] = {}
    for path, number in numbers.items():
        if first := re.match(r"\[.*?\]|\.\w+", path):
            parts.setdefault(first[0], {})[path[first.end() :]] = number
    return parts


def _array_ids(numbers: Numbers) -> list[int]:
    return [id(number) for number in numbers.values() if type(number) not in ATOMS]
