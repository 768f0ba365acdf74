"""Tells an infinity that the code writes into its state from one that Python or NumPy computed.

No operation of a framework makes either, so only the code can tell: ``self.best = math.inf`` has
the infinity and the name that it is stored under on one line.
"""

import dis
import math
import re
from typing import Any

from edgewise._core.bytecode import instructions_of, line_of, names_by_line, names_in
from edgewise._core.undo.journal import Journal

_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)


def is_spelled_out(journal: Journal, name: str) -> bool:
    """`name` is that of a result, such as ``argument 0 stats['best']``."""
    # A key that the code never mentions was computed, and then its container is what counts.
    parts = [part for part in re.findall(r"[^\W\d]\w*", name) if part in journal.names]
    constants = {variable for variable, value in journal.variables if _is_infinity(value)}
    beside = [_beside_infinity(instructions_of(code), constants) for code in journal.codes.values()]
    if not parts:
        # The state is an argument itself, which the code knows by another name.
        return any(beside)
    return any(parts[-1] in names for names in beside)


def _beside_infinity(instructions: list[dis.Instruction], constants: set[str]) -> set[str]:
    """The names on the lines that have an infinity, or a variable that was given one."""
    lines, holders = names_by_line(instructions), set(constants)
    spelling: set[int | None] = set()
    for instruction in instructions:
        names = set(names_in(instruction))
        if _is_infinity(instruction.argval) or ("LOAD" in instruction.opname and names & holders):
            spelling.add(line_of(instruction))
        elif instruction.opname == "STORE_FAST" and line_of(instruction) in spelling:
            holders |= names
    return {name for line in spelling for name in lines[line]}


def _is_infinity(value: Any) -> bool:
    if type(value) is str:
        return _INFINITY.fullmatch(value) is not None
    return type(value) is float and math.isinf(value)
