"""Times `import edgewise` beside `import numpy`, each in a new interpreter."""

import statistics
import subprocess
import sys

from tests.benchmarks.timing import verdict


def import_seconds(module):
    code = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def run():
    rounds = [(import_seconds("edgewise"), import_seconds("numpy")) for _ in range(11)]
    own, peer = map(statistics.median, zip(*rounds[1:], strict=True))
    row = [f"{1000 * own:.0f} ms", f"{1000 * peer:.0f} ms", f"{own / peer:.2f}", verdict(own < 0.2)]
    return [(["`import edgewise`", "`import numpy`", "Ratio", "Target of 200 ms"], [row])]
