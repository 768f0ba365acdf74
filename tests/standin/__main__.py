"""Compiles the stand-in if its sources have changed, and starts Python on it."""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tests.standin import VARIABLE

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def compiled_library():
    version = metadata.version("torch")
    torch = Path(find_spec("torch").origin).parent
    if not version.startswith("2.13.") or any(torch.glob("lib/libtorch_cuda*")):
        sys.exit(
            f"The stand-in needs the CPU build of PyTorch 2.13, and this is {version}. "
            "See docs/contributing/building.md for how to get that build."
        )
    sources = sorted((HERE / "native").iterdir())
    digest = hashlib.sha256(b"".join([bytes(torch), *map(Path.read_bytes, sources)])).hexdigest()
    library = ROOT / "build" / "standin" / f"{digest[:12]}.so"
    if library.exists():
        return library
    if not shutil.which("g++"):
        sys.exit("The stand-in needs g++, which is not on the path.")
    library.parent.mkdir(parents=True, exist_ok=True)
    # Another process may be compiling too, and must not load half a file.
    unfinished = library.with_suffix(f".{os.getpid()}")
    options = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{torch}/include"]
    links = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    source = HERE / "native" / "device.cpp"
    subprocess.run(["g++", *options, source, "-o", unfinished, *links], check=True)
    return unfinished.replace(library)


def main():
    if len(sys.argv) < 2:
        sys.exit("usage: python -m tests.standin ARGUMENTS OF PYTHON")
    # By way of sitecustomize, it also reaches pytest's workers and the kernels of the guides.
    paths = [HERE / "startup", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    added = {VARIABLE: str(compiled_library()), "PYTHONPATH": os.pathsep.join(map(str, paths))}
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | added)


if __name__ == "__main__":
    main()
