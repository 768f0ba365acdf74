"""Tags by an array's identity. JAX has no views, and only a Ref is ever written to."""

import weakref
from collections.abc import Callable
from typing import Any

from edgewise._backends.jax.arrays import is_array
from edgewise._core.ops import Tag


class ArrayTags:
    def __init__(self) -> None:
        self._tags: dict[int, tuple[object, Tag | None]] = {}

    def get(self, array: Any, first: Callable[[Any], Tag | None]) -> Tag | None:
        if id(array) not in self._tags:
            self.set(array, first(array))
        return self._tags[id(array)][1]

    def set(self, array: Any, tag: Tag | None) -> None:
        if is_array(array):
            key, tags = id(array), self._tags
            tags[key] = weakref.ref(array, lambda _: tags.pop(key, None)), tag
