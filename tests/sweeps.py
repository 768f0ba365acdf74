"""A pytest plugin that runs a seeded sample of each wide sweep, or on request the whole of it.

`@pytest.mark.sweep("name", keep=3)` keeps three of the marked tests of a function that differ only
in the parameter `name`. So each value of every other parameter is still tried. On single rows of a
parameter, `kind="..."` gives those rows a sample of their own.
"""

import hashlib
from collections import defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption("--whole-sweeps", action="store_true", help="take no sample of the sweeps")
    parser.addoption("--sweep-seed", type=int, default=0, help="chooses the sample of each sweep")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "sweep(*parameters, keep=1, kind=''): run a sample of these parameters' values"
    )


# After -k and -m, so that the sample is of the tests that were asked for.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    sweeps = defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("sweep"):
            sweeps[_sweep_of(item, *mark.args, **mark.kwargs)].append(item)
    if config.getoption("--whole-sweeps"):
        return
    seed = config.getoption("--sweep-seed")
    left_out = set()
    for (*_, keep), members in sweeps.items():
        left_out.update(sorted(members, key=lambda item: _sort_key(seed, item))[keep:])
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def _sweep_of(item, *swept, keep=1, kind=""):
    """What the tests of one sweep have in common."""
    values = item.callspec.params if hasattr(item, "callspec") else {}
    if not swept or set(swept) - set(values) or keep < 1:
        raise pytest.UsageError(
            f"{item.nodeid}: a sweep names some of {list(values)}, and keeps at least one test"
        )
    # By identity, since a value need not be hashable.
    others = tuple(id(value) for name, value in values.items() if name not in swept)
    return item.parent.nodeid, item.originalname, others, kind, keep


def _sort_key(seed, item):
    """A hash that is the same in every worker, whichever other tests are collected."""
    return hashlib.sha256(f"{seed} {item.nodeid}".encode()).digest()
