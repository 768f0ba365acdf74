"""Times rivals in turn within one process, so that their ratio survives a noisy machine."""

import statistics
import time


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def medians(rounds, **rivals):
    """The median time of each rival, after one round that is not counted."""
    times = [{name: seconds(rival) for name, rival in rivals.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(row[name] for row in times[1:]) for name in rivals}


def verdict(is_met):
    return "met" if is_met else "**missed**"
