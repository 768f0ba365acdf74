"""The command beside TrainCheck, on one script with one bug planted at a time."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """\
import os

import torch
from torch import nn

torch.manual_seed(0)
classes = torch.randint(4, (320,))
points = torch.randn(4, 10)[classes] + torch.randn(320, 10)
model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
for epoch in range(3):
    model.train()
    for rows in torch.randperm(256).split(32):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(points[rows]), classes[rows])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.eval()
    with torch.no_grad():
        held_out = nn.functional.cross_entropy(model(points[256:]), classes[256:])
open(os.environ["RESULT"], "w").write(repr(held_out.item()))
"""
HEALTHY = "healthy, with another seed"
CLIPPING = "        nn.utils.clip_grad_norm_(model.parameters(), 1.0)\n"
STEP = "        optimizer.step()\n"
EDITS = {
    HEALTHY: ("manual_seed(0)", "manual_seed(1)"),
    "no `zero_grad`": ("        optimizer.zero_grad()\n", ""),
    "no `eval`": ("    model.eval()\n", ""),
    "head replaced after the optimizer": ("for epoch", "model[3] = nn.Linear(32, 4)\nfor epoch"),
    "softmax before the loss": ("model(points[rows])", "model(points[rows]).softmax(1)"),
    "clipping after the step": (CLIPPING + STEP, STEP + CLIPPING),
}
# Its default way of tracking the model changes this script's result.
COLLECT = (
    "traincheck-collect --pyscript train.py --models-to-track model --model-tracker-style sampler"
)


def timed(folder, *commands):
    """The seconds that the commands take, and the script's result."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "RESULT": str(folder / "result.txt")}
    options = {"cwd": folder, "env": environment, "capture_output": True}
    (folder / "result.txt").unlink(missing_ok=True)
    start = time.perf_counter()
    for command in commands:
        subprocess.run(command.split(), **options)
    return time.perf_counter() - start, (folder / "result.txt").read_text()


def with_script(folder, text):
    folder.mkdir()
    (folder / "train.py").write_text(text)
    return folder


def run():
    rows, on_healthy = [], set()
    with tempfile.TemporaryDirectory() as root:
        reference = with_script(Path(root, "reference"), SCRIPT)
        learn = "traincheck-infer -f trace -o ../invariants.json"
        learning, _ = timed(reference, f"{COLLECT} --output-dir trace", learn)
        for number, (name, edit) in enumerate(EDITS.items()):
            folder = with_script(Path(root, str(number)), SCRIPT.replace(*edit))
            plain, expected = timed(folder, "python train.py")
            ours, our_result = timed(folder, "python -m edgewise --json ours.json train.py")
            check = "traincheck-check -f trace -i ../invariants.json -o theirs"
            theirs, their_result = timed(folder, f"{COLLECT} --output-dir trace", check)
            assert our_result == their_result == expected
            findings = json.loads((folder / "ours.json").read_text())["findings"]
            summary = json.loads(next(folder.glob("theirs/**/violations_summary.json")).read_text())
            broken = {violation["display_name"] for violation in summary["violations"]}
            on_healthy |= broken if name == HEALTHY else set()
            kinds = ", ".join(finding["kind"] for finding in findings) or "nothing"
            counts = [f"{len(broken)}", "" if name == HEALTHY else f"{len(broken - on_healthy)}"]
            rows.append([name, kinds, f"{ours / plain:.1f}", *counts, f"{theirs / plain:.1f}"])
        rows.append(["its reference run, once", "", "", "", "", f"{learning / plain:.1f}"])
    header = ["Script", "**edgewise** finds", "Time", "TrainCheck's violations"]
    return [([*header, "Not on the healthy script", "Time"], rows)]
