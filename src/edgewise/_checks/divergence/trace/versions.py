"""The releases and the device that a run used."""

import platform
import sys
from typing import Any

from edgewise._checks.divergence.live import LiveSide
from edgewise._core.location import package_of

# They are stored, and are seldom why numbers change.
_SELDOM_MATTER = ("python", "edgewise", "numpy")


def setting_of(side: LiveSide) -> dict[str, Any]:
    """With each installed package that has a line in the run."""
    files = {line.filename for n in side.record.nodes if n.site for line in n.site.lines}
    packages = [*sorted(filter(None, map(package_of, files))), side.backend.name, *_SELDOM_MATTER]
    found = {name: getattr(sys.modules.get(name), "__version__", "") for name in packages}
    found["python"] = platform.python_version()
    devices = side.backend.devices
    accelerators = filter(None, (devices.accelerator_of(leaf.array) for leaf in side.record.leaves))
    return {
        "precision": side.record.precision.name,
        "versions": {name: str(version) for name, version in found.items() if version},
        "device": next(map(devices.name_of, accelerators), f"the CPU ({platform.machine()})"),
    }


def described(setting: dict[str, Any]) -> str:
    versions = setting["versions"].items()
    shown = (f"{name} {version}" for name, version in versions if name not in _SELDOM_MATTER)
    return f"on {setting['device']} with {', '.join(shown)}"
