"""Runs a test in processes of its own.

That is for what a process can set up only once (a process group, the number of JAX devices), and
for crashes that would end the process.
"""

import functools
import inspect
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import pytest

import edgewise
from edgewise_site.speed import collect_garbage_rarely

_ROOT = Path(__file__).resolve().parents[1]
# Only a hang should reach this, even on a busy machine.
_SECONDS = 600
_LINES_SHOWN = 60
_PARAMETERS = "parameters.pickle"


def isolated(ranks=1, devices=None):
    """Run the test in a new process for each rank, each with `devices` JAX CPU devices.

    The test must be a module's own function, without fixtures. Its parameters are pickled.
    """

    def decorate(test):
        @functools.wraps(test)
        def launch(**parameters):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, _PARAMETERS).write_bytes(pickle.dumps(parameters))
                failures = _failures(test, ranks, devices, Path(folder))
            if failures:
                pytest.fail("\n\n".join(failures), pytrace=False)

        launch.in_this_process = test
        return launch

    return decorate


def join_ranks():
    """Join the gloo group of an `isolated` test, and return this process's rank."""
    import torch.distributed as dist

    rank, ranks = int(os.environ["ISOLATED_RANK"]), int(os.environ["ISOLATED_RANKS"])
    store = dist.FileStore(os.environ["ISOLATED_STORE"], ranks)
    # A rank that times out fails with a traceback, which shows where it was waiting.
    timeout = timedelta(seconds=90)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    return rank


def _environment(ranks, devices, folder):
    source = Path(edgewise.__file__).parents[1]
    paths = [source, _ROOT / "docs" / "_ext", _ROOT, os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "ISOLATED_RANKS": str(ranks),
        "ISOLATED_STORE": str(folder / "store"),
        # Otherwise gloo listens on the address of the host's name.
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    if jax := sys.modules.get("jax"):
        # What tests/conftest.py set.
        for option in ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"):
            if (value := jax.config.values[option]) is not None:
                environment[option.upper()] = str(value)
    if devices is not None:
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    return environment


def _failures(test, ranks, devices, folder):
    path = Path(inspect.getfile(test)).resolve().relative_to(_ROOT)
    module = ".".join(path.with_suffix("").parts)
    arguments = [module, test.__name__, folder / _PARAMETERS]
    command = [sys.executable, "-X", "faulthandler", "-m", __name__, *arguments]
    environment = _environment(ranks, devices, folder)
    logs = [folder / f"rank-{rank}.log" for rank in range(ranks)]
    with ExitStack() as stack:
        children = []
        for rank, log in enumerate(logs):
            child = subprocess.Popen(
                command,
                env=environment | {"ISOLATED_RANK": str(rank)},
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.enter_context(child)
            stack.callback(child.kill)
            children.append(child)
        codes = _exit_codes(children)
    if all(code == 0 for code in codes):
        return []
    # A rank that failed comes before those that were only waiting for it.
    order = sorted(range(ranks), key=lambda rank: codes[rank] is None)
    return [_describe(rank, codes[rank], logs[rank]) for rank in order if codes[rank] != 0]


def _exit_codes(children):
    """Wait for all, or for one to fail: the others might wait for that one forever."""
    deadline = time.monotonic() + _SECONDS
    while True:
        codes = [child.poll() for child in children]
        if any(codes) or None not in codes or time.monotonic() > deadline:
            return codes
        time.sleep(0.05)


def _describe(rank, code, log):
    if code is None:
        outcome = "was still running"
    elif code < 0:
        outcome = f"was killed by signal {-code}"
    else:
        outcome = "failed"
    lines = log.read_text(errors="replace").splitlines()[-_LINES_SHOWN:]
    return "\n".join([f"rank {rank} {outcome}", *lines])


def _run_here(module, name, parameters):
    collect_garbage_rarely()
    code = 0
    try:
        test = getattr(import_module(module), name).in_this_process
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(0)
        test(**pickle.loads(Path(parameters).read_bytes()))
    # pytest's own failures are not of the class Exception.
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # An orderly exit can hang or abort in gloo's threads once another rank has gone.
    os._exit(code)


if __name__ == "__main__":
    _run_here(*sys.argv[1:])
