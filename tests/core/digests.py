"""A deep digest of objects and files. It is the oracle, so it imports nothing of edgewise."""

import hashlib
import io
import mmap
import os
import pickle
import random
from collections import deque
from pathlib import Path
from types import FunctionType

import numpy as np


def digest(root, folder):
    """Maps the path of each object and file to its contents, and each object's identity."""
    found = dict(_objects("root", root))
    for path in sorted(folder.rglob("*")):
        if path.is_symlink():
            found[str(path)] = "link", os.readlink(path)  # noqa: PTH115
        else:
            found[str(path)] = "folder" if path.is_dir() else _hashed(path.read_bytes())
    return found


def _hashed(data):
    return hashlib.sha1(data).hexdigest()


def _objects(path, item):
    if isinstance(item, int | float | str | bytes | Path | None):
        yield path, repr(item)
        return
    yield f"{path} is", (id(item), type(item))
    if isinstance(item, np.ndarray):
        # With objects in it, the bytes are their addresses.
        yield path, (item.dtype, item.shape, _hashed(item.tobytes()))
        for position, part in enumerate(item if item.dtype == object and item.ndim == 1 else ()):
            yield from _objects(f"{path}[{position}]", part)
        if isinstance(item.base, np.ndarray):
            yield f"{path}.base", _hashed(item.base.tobytes())
    elif isinstance(item, random.Random | np.random.Generator | np.random.RandomState):
        yield path, _hashed(pickle.dumps(item))
    elif isinstance(item, io.IOBase):
        item.flush()
        yield path, item.tell()
    elif isinstance(item, mmap.mmap):
        yield path, (item.tell(), item[:])
    elif isinstance(item, FunctionType):
        yield from _objects(f"{path}()", item())
    elif isinstance(item, set | bytearray) or (isinstance(item, list) and len(item) > 100):
        yield path, _hashed(repr(sorted(item) if isinstance(item, set) else item).encode())
    else:
        yield from _parts(path, item)


def _parts(path, item):
    items = item.items() if isinstance(item, dict) else ()
    items = list(enumerate(item) if isinstance(item, list | tuple | deque) else items)
    yield path, [key for key, _ in items]
    for key, part in items:
        yield from _objects(f"{path}[{key!r}]", part)
    for name in dir(item):
        if name.startswith(("field", "first", "second", "third")) and hasattr(item, name):
            yield from _objects(f"{path}.{name}", getattr(item, name))
