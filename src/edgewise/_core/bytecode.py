"""Reads from a function's bytecode what it may touch, before it runs.

The answers err on the side of too much: a name counts whatever object it is looked up on.
"""

import dis
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_STORES = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL"}
_EDITS = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR"}
# These edit the object that they are looked up on, and the next ones edit an argument.
_EDITING_METHODS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "partition"),
    *("pop", "popitem", "popleft", "put", "remove", "reverse", "setdefault", "sort", "update"),
}
_EDITING_CALLS = {"at", "copyto", "fill_diagonal", "out", "place", "putmask", "setattr", "shuffle"}
BY_STRING = {"getattr", "setattr", "delattr", "vars", "globals", "__dict__"}


class Mentions(NamedTuple):
    # Of attributes, globals and modules, and the strings that could be such names.
    names: frozenset[str]
    # The attributes and globals that it assigns or deletes.
    stored: frozenset[str]
    # What leads to a thing that it edits in place: `self` and `rows` in ``self.rows[i] = 0``.
    edited: frozenset[str]
    # Those on a line that computes an attribute's name, as ``getattr(self, name)`` does.
    computed: frozenset[str]
    imported: frozenset[str]


@lru_cache(8192)
def mentions(code: CodeType) -> Mentions:
    instructions = [
        # Python 3.11 does not look up the keywords of a call.
        i._replace(argval=part.co_consts[i.arg or 0]) if i.opname == "KW_NAMES" else i
        for part in nested(code)
        for i in dis.get_instructions(part)
    ]
    # Expressions that start at one place are a chain: `self`, `self.rows`, `self.rows[i]`.
    chains: dict[object, set[str]] = defaultdict(set)
    lines: dict[object, set[str]] = defaultdict(set)
    for instruction in instructions:
        chains[_start(instruction)].update(_names(instruction))
        lines[_start(instruction)[0]].update(_names(instruction))

    edited = {name for line in lines.values() if line & _EDITING_CALLS for name in line}
    for edit in filter(_edits, instructions):
        # The object in ``getattr(self, name)[i] = x`` does not start where the target does.
        is_computed = chains[_start(edit)] & BY_STRING
        edited |= lines[_start(edit)[0]] if is_computed else chains[_start(edit)]
    aliases = [i for i in instructions if "STORE_FAST" in i.opname and edited & {*_names(i)}]
    edited.update(*(lines[_start(i)[0]] for i in aliases))

    by_string = {number for number, line in lines.items() if line & BY_STRING}
    literal = {_start(i)[0] for i in instructions if i.opcode in dis.hasconst and any(_names(i))}
    formatted = {_start(i)[0] for i in instructions if i.opname.startswith("FORMAT")}
    stored = {i.argval for i in instructions if i.opname in _STORES}
    return Mentions(
        frozenset(n for i in instructions if i.opcode not in dis.haslocal for n in _names(i)),
        frozenset(stored.union(*(lines[number] for number in by_string))),
        frozenset(edited),
        frozenset().union(*(lines[number] for number in by_string - (literal - formatted))),
        frozenset(i.argval for i in instructions if i.opname == "IMPORT_NAME"),
    )


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions, lambdas and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _names(instruction: dis.Instruction) -> Iterator[str]:
    values = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    return (value for value in values if isinstance(value, str) and value.isidentifier())


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset


def _edits(instruction: dis.Instruction) -> bool:
    is_in_place = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
    is_method = instruction.opcode in dis.hasname and instruction.argval in _EDITING_METHODS
    return is_in_place or is_method or instruction.opname in _EDITS
