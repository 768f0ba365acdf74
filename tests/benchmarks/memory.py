"""Peak memory, in a process of its own, since a peak never comes down. Linux only."""

import os
import re
import subprocess
import sys
from pathlib import Path


def peak_growth(module, call):
    """In bytes. `call` is source that prepares a function and passes it to `print_growth`."""
    # Otherwise malloc keeps freed blocks, and a warm-up hides what the next run needs.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, "-c", f"from {module} import *; {call}"]
    return int(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def print_growth(function):
    def status(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    function()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status("VmRSS")
    function()
    print(status("VmHWM") - before)
