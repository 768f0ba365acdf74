"""The kernel that runs a guide: ``python -m edgewise_site.kernel DEVICE -f CONNECTION_FILE``."""

import sys

from ipykernel.kernelapp import IPKernelApp

from edgewise_site import device, strict_warnings


def main(device_name: str, *kernel_arguments: str) -> None:
    # Not in an IPython startup file, where an exception would be ignored.
    device.select(device_name)
    app = IPKernelApp.instance()
    # At the default log level, each page would warn that its loopback connection is not encrypted.
    app.initialize([*kernel_arguments, "--log-level=ERROR", "--HistoryManager.enabled=False"])
    assert app.shell is not None
    # Not sooner: the kernel adds filters of its own, and on some Pythons it warns as it starts.
    app.shell.events.register("pre_run_cell", lambda _: strict_warnings.enable())
    app.start()


if __name__ == "__main__":
    main(*sys.argv[1:])
