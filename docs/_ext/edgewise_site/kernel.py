"""The kernel that runs a guide: ``python -m edgewise_site.kernel DEVICE -f CONNECTION_FILE``."""

import sys
from typing import Any

from ipykernel.kernelapp import IPKernelApp

from edgewise_site import device, placement, speed, strict_warnings


def main(device_name: str, *kernel_arguments: str) -> None:
    speed.collect_garbage_rarely()
    # Not in an IPython startup file, where an exception would be ignored.
    device.select(device_name)
    app = IPKernelApp.instance()
    # At the default log level, a kernel on TCP warns that its connection is not encrypted.
    app.initialize([*kernel_arguments, "--log-level=ERROR", "--HistoryManager.enabled=False"])
    assert app.shell is not None
    # Not sooner: the kernel adds filters of its own, and on some Pythons it warns as it starts.
    app.shell.events.register("pre_run_cell", lambda _: strict_warnings.enable())
    app.shell.events.register("post_run_cell", lambda _: _check_placement(device_name, app.shell))
    app.start()


def _check_placement(device_name: str, shell: Any) -> None:
    own = {name: value for name, value in shell.user_ns.items() if name not in shell.user_ns_hidden}
    try:
        placement.require(device_name, own)
    except device.DeviceError as error:
        print(error, file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
