"""Lets ``pytest --doctest-modules --pyargs edgewise`` run with only one framework installed."""

import re
from importlib.util import find_spec
from pathlib import Path

_IMPORT = re.compile(r"^(?: *>>> )?(?:import|from) (jax|torch)\b", re.MULTILINE)


def _can_be_tested(path: Path) -> bool:
    source = path.read_text(encoding="utf-8")
    return ">>> " in source and all(map(find_spec, _IMPORT.findall(source)))


collect_ignore = [path for path in Path(__file__).parent.rglob("*.py") if not _can_be_tested(path)]
