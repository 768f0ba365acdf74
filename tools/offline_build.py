"""Run the doctests, the site and the library's tests on a host with no network and no nox."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LINES_SHOWN = 60


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path, help="a folder with tools/offline-packages.txt")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="gpu")
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "docs" / "_build" / "offline",
        help="the folder for the record, site.zip and the two logs",
    )
    options = parser.parse_args()
    if not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no wheel; see docs/contributing/gpu.md")
    return options


def install(wheels: Path, target: str) -> None:
    """Into a folder of their own, so that the host's environment stays as it is."""
    flags = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", target]
    command = [sys.executable, "-m", "pip", "install", *flags, *map(str, wheels.glob("*.whl"))]
    if subprocess.run(command).returncode:
        sys.exit(f"The wheels in {wheels} do not install on this host.")


def passes(arguments: list[str], log: Path, packages: str) -> bool:
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), packages]),
        # So that the log is whole even if the host's time runs out.
        "PYTHONUNBUFFERED": "1",
        # A plugin of the host's may warn as it loads, and warnings are errors.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    start = time.monotonic()
    with log.open("w") as file:
        command = [sys.executable, *arguments]
        status = subprocess.call(command, cwd=ROOT, env=environment, stdout=file, stderr=file)
    ending = log.read_text(errors="replace").splitlines()[-(LINES_SHOWN if status else 3) :]
    outcome = f"{log.stem}: {'FAILED' if status else 'passed'} in {time.monotonic() - start:.0f} s"
    print("\n".join([*ending, f"{outcome}; see {log}", ""]), flush=True)
    return status == 0


def main() -> None:
    options = parse_arguments()
    out, device = options.out.resolve(), ["--device", options.device]
    out.mkdir(parents=True, exist_ok=True)
    (out / "site.zip").unlink(missing_ok=True)
    workers = ["-pxdist.plugin", "--numprocesses=auto", "--maxprocesses=12", "--dist=worksteal"]
    # tests/docs tries the build's own rules, and does so on the CPU.
    tests = ["-m", "pytest", "tests", "--ignore=tests/docs", "-q", "--tb=short", *workers, *device]
    site = ["tools/build_site.py", "--record", str(out), *device]
    with tempfile.TemporaryDirectory() as packages, ThreadPoolExecutor() as pool:
        install(options.wheels, packages)
        # Side by side, and both to the end: one run on a borrowed card should show every fault.
        tested = pool.submit(passes, tests, out / "tests.log", packages)
        built = passes(site, out / "site.log", packages)
        if built:
            shutil.make_archive(str(out / "site"), "zip", ROOT / "docs" / "_build" / "html")
        else:
            print(f"No record was saved. Any in {out} is from an earlier run.")
        sys.exit(0 if tested.result() and built else 1)


if __name__ == "__main__":
    main()
