"""Objects whose state is outside of Python. Open files are restored, and the others are named."""

import array
import io
import pickle
import subprocess
import threading
import weakref
from typing import Any

from edgewise._core.call import CannotUndo, stopping_the_run
from edgewise._core.location import is_library
from edgewise._core.objects import traits
from edgewise._core.places import Place
from edgewise._core.undo import handles
from edgewise._core.undo.following import FollowedState

# The objects of these modules lead out of the process, or to another thread.
_CONNECTIONS = ("queue", "_queue", "multiprocessing", "concurrent", "socket", "sqlite3")
_OPAQUE = (
    *(array.array, pickle.Pickler, subprocess.Popen, threading.Event),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary),
)
_PYBIND11_RECORD = "pybind11_detail_function_record"


class OutsideState:
    def __init__(self, state: FollowedState) -> None:
        # Weakly, or the copies of the weights would wait for the garbage collector.
        self._state: FollowedState = weakref.proxy(state)
        # Both by id, and only what the call names.
        self.open_files: dict[int, handles.SavedFile | handles.SavedText] = {}
        self._out_of_reach: dict[int, Any] = {}

    def save(self, item: Any) -> None:
        """Saves an open file, or notes an object with hidden state. Ignores anything else."""
        kind: type = type(item)
        is_file = traits(kind).is_left_alone and issubclass(kind, io.IOBase)
        if not (is_file or _has_hidden_state(kind)) or not self._state.is_named(item):
            return
        if not is_file:
            self._out_of_reach[id(item)] = item
        elif is_library(kind.__module__) and not handles.is_console(item):
            self._save_file(item)

    def _save_file(self, file: Any) -> None:
        if id(file) not in self.open_files:
            self._state.require_room(file, handles.bytes_to_save(file))
            if saved := handles.saved_handle(file):
                self.open_files[id(file)] = saved
            else:
                self._out_of_reach[id(file)] = file

    def refuse_to_close(self, item: Any) -> None:
        if id(item) in self.open_files:
            (name,) = self._state.names_of([item])
            with stopping_the_run():
                raise CannotUndo(
                    f"fn was stopped before it closed `{name}`, a file that edgewise would not be "
                    "able to reopen. Close it outside of fn"
                )

    def restore(self) -> None:
        threads = self._state.threads
        for key, saved in reversed(self.open_files.items()):
            file = self._state.found[key]
            if threads.use(file):
                threads.kept[key] = file
            elif not saved.restore():
                self._out_of_reach[key] = file

    def not_restored(self) -> list[str]:
        """What only a package's code gets at, such as the core of a tokenizer, is left out."""
        names = self._state.own_names | {""}
        places = [(self._state.place_of(item), item) for item in self._out_of_reach.values()]
        return [
            f"`{place}` ({type(item).__name__})"
            for place, item in places
            if place and _last_name(place) in names
        ]


def _has_hidden_state(kind: type) -> bool:
    own = traits(kind)
    if kind in _OPAQUE or str(kind.__module__).partition(".")[0] in _CONNECTIONS:
        return True
    # A descriptor is a part of its class, and pybind11's record is a part of its function.
    is_part_of_code = hasattr(kind, "__get__") or kind.__name__.startswith(_PYBIND11_RECORD)
    return own.is_extension and not own.is_left_alone and not is_part_of_code


def _last_name(place: Place) -> str:
    """The name of the last attribute or variable in a path. Empty if the path has neither."""
    while place.parent and not place.step.startswith("."):
        place = place.parent
    return place.step.removeprefix(".") if place.parent or place.is_captured else ""
