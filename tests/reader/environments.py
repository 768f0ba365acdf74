"""Virtual environments that start with packages of this one, so that pip has little to do."""

import os
import shutil
import sysconfig
import venv
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def create(folder, preinstalled):
    """The interpreter of a new environment, which has pip and the `preinstalled` requirements.

    Unpacking PyTorch and compiling its bytecode again would take longer than all the tests that
    use it. pip still resolves each requirement later, and installs or replaces what it has to.
    """
    venv.create(folder, symlinks=True)
    target = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for distribution in _with_dependencies(["pip", *preinstalled]):
        for file in distribution.files:
            # Console scripts are outside site-packages, and name this interpreter.
            if ".." not in file.parts:
                for name in (file, cache_from_source(file)):
                    _link(Path(distribution.locate_file(name)), target / name)
    return folder / "bin" / "python"


def _with_dependencies(requirements):
    seen, pending = set(), [Requirement(text) for text in requirements]
    while pending:
        requirement = pending.pop()
        wanted = {(canonicalize_name(requirement.name), x) for x in ("", *requirement.extras)}
        for name, extra in wanted - seen:
            needs = map(Requirement, metadata.requires(name) or [])
            pending += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
        seen |= wanted
    return [metadata.distribution(name) for name, extra in seen if not extra]


def _link(source, target):
    """With a hard link, pip can remove the file there and leave ours alone."""
    if not source.exists() or target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        # Another file system. The modification time keeps the bytecode valid.
        shutil.copy2(source, target)
