"""Takes the entries that a run added out of a ``functools.lru_cache`` with a size limit.

Such an entry may hold a tracer, or an array of a float64 run. The cache's table cannot be restored
like a dict: an eviction reuses the old entry for the new result, so the old key would lead to that.
"""

import gc
import inspect
from functools import lru_cache
from itertools import pairwise
from typing import Any

from edgewise._core.location import is_own

CACHE = type(lru_cache(len))


def is_own_cache(item: Any) -> bool:
    """The user's own cache may hand out a model. A package's cache holds no such state."""
    code = getattr(inspect.unwrap(item), "__code__", None) if type(item) is CACHE else None
    return code is not None and is_own(code.co_filename)


def held_by(cache: Any) -> list[Any]:
    """All but the table. Each key comes just before its result, or with no limit, in a dict."""
    table = _table_of(cache)
    return [part for part in gc.get_referents(cache) if part is not table]


def remove_new_entries(cache: Any, held_before: list[Any]) -> None:
    """An entry that was evicted stays out, and is computed again when it is next needed."""
    new = {key for key, _ in _entries(held_by(cache)) - _entries(held_before)}
    table = _table_of(cache) or {}
    for key in [key for key in table if id(key) in new]:
        del table[key]


def _entries(held: list[Any]) -> set[tuple[int, int]]:
    """The ids of each key and its result, among pairs that begin with no key."""
    # Each result is followed by the class of the entries.
    return {(id(key), id(result)) for key, result in pairwise(held) if type(result) is not type}


def _table_of(cache: Any) -> dict[Any, Any] | None:
    """The dict from each key to its entry. None if the cache has no limit."""
    if cache.cache_info().maxsize is None:
        return None
    # The entries come first, and after the table only the function's attributes are a dict.
    dicts = [x for x in gc.get_referents(cache) if type(x) is dict and x is not vars(cache)]
    return dicts[-1]
