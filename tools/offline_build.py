"""Run the doctests, the site and the library's tests on a host with no network and no nox."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

TESTS = {
    "checks": ["tests/checks"],
    "core": ["tests/core"],
    # tests/docs tries the build's own rules, and does so on the CPU.
    "rest": ["tests", "--ignore=tests/checks", "--ignore=tests/core", "--ignore=tests/docs"],
}
PARTS = ["site", *TESTS]
CORES_FOR_A_PART, MOST_WORKERS = 4, 12
MIB = 2**20
SIZE_LIMIT = 64 * MIB
SECONDS_TO_REPORT = 30
# For each part. A remote shell may keep only the end of the output.
SUMMARY_LENGTH, LINE_LENGTH = 2500, 200
# As pytest lists one, and as Sphinx does.
FAILURE = re.compile(r"FAILED |ERROR |(\S+: )?(ERROR|WARNING): ")

is_interrupted = threading.Event()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path, help="a folder with tools/offline-packages.txt")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="gpu")
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "docs" / "_build" / "offline",
        help="the folder for the record, site.zip and each part's log",
    )
    parser.add_argument(
        "--part", action="append", choices=PARTS, help="run only this; may be given again"
    )
    parser.add_argument(
        "--deadline",
        metavar="SECONDS",
        type=int,
        default=510,
        help="stop a part after this long (%(default)s), and a test after half of it",
    )
    parser.add_argument(
        "--check-size",
        action="store_true",
        help=f"run nothing, and fail if the checkout and the wheels exceed {SIZE_LIMIT // MIB} MiB",
    )
    options = parser.parse_args()
    if not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no wheel; see docs/contributing/gpu.md")
    if options.deadline < 1:
        parser.error(f"--deadline must be at least 1, got {options.deadline}")
    options.out = options.out.resolve()
    return options


def check_size(wheels: Path) -> None:
    """What is carried is the wheels, and every file that git does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        names = subprocess.check_output(command, cwd=ROOT).split(b"\0")
    except (OSError, subprocess.CalledProcessError):
        sys.exit("--check-size needs git and a checkout, to know which files are carried.")
    paths = {*(ROOT / os.fsdecode(name) for name in names), *wheels.resolve().rglob("*")}
    sizes = {path: path.lstat().st_size for path in paths if path.is_file()}
    verdict = f"{sum(sizes.values()) / MIB:.1f} MiB to carry, of {SIZE_LIMIT // MIB} allowed."
    if sum(sizes.values()) > SIZE_LIMIT:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
        listing = "".join(f"\n{sizes[path] / MIB:6.1f} MiB  {path}" for path in largest)
        sys.exit(f"{verdict} The largest files:{listing}")
    print(verdict)


def install(wheels: Path, target: str) -> None:
    """Into a folder of their own, so that the host's environment stays as it is."""
    flags = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", target]
    command = [sys.executable, "-m", "pip", "install", *flags, *map(str, wheels.glob("*.whl"))]
    if subprocess.run(command).returncode:
        sys.exit(f"The wheels in {wheels} do not install on this host.")


def command_of(part: str, options: argparse.Namespace, workers: int) -> list[str]:
    device = ["--device", options.device]
    if part == "site":
        # A rehearsal on the stand-in GPU gets no record.
        is_real = options.device == "cpu" or not os.environ.get("EDGEWISE_STANDIN")
        record = ["--record", str(options.out)] if is_real else []
        return [sys.executable, "tools/build_site.py", *record, *device]
    return [
        *(sys.executable, "-m", "pytest", *TESTS[part], "-q", "--tb=short", *device),
        *("-pxdist.plugin", f"--numprocesses={workers}", "--dist=worksteal"),
        # A test that hangs shows where and ends its worker, which is then replaced.
        f"-ofaulthandler_timeout={options.deadline / 2}",
        "-ofaulthandler_exit_on_timeout=true",
    ]


def environment_with(packages: str) -> dict[str, str]:
    paths = [str(ROOT / "src"), packages, os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        # So that the log is whole even if the host's time runs out.
        "PYTHONUNBUFFERED": "1",
        # A plugin of the host's may warn as it loads, and warnings are errors.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        # Or pytest leaves the reason out of its list of failures.
        "COLUMNS": str(LINE_LENGTH),
        "NO_COLOR": "1",
        "EDGEWISE_SKIP_MISSING": "1",
        # Otherwise every process that compiles starts one more for each core.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def outcome_of(command: list[str], packages: str, log: Path, deadline: int) -> str:
    end = time.monotonic() + deadline
    with log.open("w") as file:
        if is_interrupted.is_set():
            return "NOT STARTED"
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment_with(packages),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            process_group=0,
        )
    while (status := process.poll()) is None and time.monotonic() < end:
        if is_interrupted.wait(0.1):
            break
    # Ctrl-C makes it report what has failed so far. Its workers must not keep the card after that.
    for number in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(SECONDS_TO_REPORT)
    if status is None:
        return "INTERRUPTED" if is_interrupted.is_set() else "OUT OF TIME"
    return "FAILED" if status else "passed"


def in_brief(log: str, has_passed: bool) -> str:
    """The failures that the log lists and its last line, or the end of a log that lists none."""
    lines = log.replace(f"{ROOT}{os.sep}", "").strip().splitlines()
    failures = [line[:LINE_LENGTH] for line in lines if FAILURE.match(line)]
    if not (has_passed or failures):
        return "\n".join(lines)[-SUMMARY_LENGTH:]
    shown = failures[: SUMMARY_LENGTH // LINE_LENGTH]
    if rest := len(failures) - len(shown):
        shown.append(f"and {rest} more, in the log")
    return "\n".join([*shown, *(line[:LINE_LENGTH] for line in lines[-1:])])


def passes(part: str, options: argparse.Namespace, packages: str, workers: int) -> bool:
    log, start = options.out / f"{part}.log", time.monotonic()
    if part == "site":
        (options.out / "site.zip").unlink(missing_ok=True)
    outcome = outcome_of(command_of(part, options, workers), packages, log, options.deadline)
    has_passed = outcome == "passed"
    report = [
        f"{part}: {outcome} after {time.monotonic() - start:.0f} s; see {log}",
        in_brief(log.read_text(errors="replace"), has_passed),
    ]
    if part == "site" and has_passed:
        shutil.make_archive(str(options.out / "site"), "zip", ROOT / "docs" / "_build" / "html")
    elif part == "site":
        report.append(f"No record was saved. Any in {options.out} is from an earlier run.")
    print("\n".join([*report, ""]), flush=True)
    return has_passed


def main() -> None:
    options = parse_arguments()
    if options.check_size:
        check_size(options.wheels)
        return
    options.out.mkdir(parents=True, exist_ok=True)
    names = [name for name in PARTS if name in (options.part or PARTS)]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    at_once = max(1, min(len(names), cores // CORES_FOR_A_PART))
    workers = min(cores // at_once, MOST_WORKERS)
    with tempfile.TemporaryDirectory() as packages, ThreadPoolExecutor(at_once) as pool:
        install(options.wheels, packages)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: is_interrupted.set())
        # Each to its end, whatever the others do: one run on a borrowed card should show it all.
        results = list(pool.map(lambda part: passes(part, options, packages, workers), names))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
