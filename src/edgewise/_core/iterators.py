"""Gives every run the same items from an iterator, which cannot be rewound."""

from collections.abc import Callable, Iterable
from typing import Any

# An item, and what puts the random generators where drawing it left them.
Drawn = tuple[Any, Callable[[], None]]

END = object()


class Replay:
    """Stands in for an iterator. Each item is drawn from the real one only once."""

    def __init__(
        self, source: Any, draw: Callable[[Any], Drawn], meet: Callable[[Any], object] = id
    ) -> None:
        self._source, self._draw, self._meet = source, draw, meet
        # Two journals may share this, and each must meet every item.
        self._drawn: list[Drawn] = []
        self._position = self._met = 0

    def _rewound(self) -> "Replay":
        self._position = 0
        return self

    def __iter__(self) -> "Replay":
        return self

    def __next__(self) -> Any:
        if self._position == len(self._drawn):
            self._drawn.append(self._draw(self._source))
        item, restore_generators = self._drawn[self._position]
        self._position += 1
        if self._position > self._met:
            self._met = self._position
            self._meet(item)
        restore_generators()
        if item is END:
            raise StopIteration
        return item

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return bool(self._source)


def recorded(iterator: Any, draw: Callable[[Any], Drawn]) -> Replay:
    # A step may hand its iterator back, and the stand-ins must not pile up.
    is_spent = type(iterator) is Replay and iterator._position == len(iterator._drawn)
    return Replay(iterator._source if is_spent else iterator, draw)


def rewind(items: Iterable[Any]) -> None:
    for item in items:
        if type(item) is Replay:
            item._rewound()
