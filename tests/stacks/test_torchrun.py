"""`python -m edgewise` under torchrun, on two gloo ranks."""

import json
import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
case, rank = sys.argv[1], dist.get_rank()
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
model = fully_shard(net) if case == "sharded" else torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.manual_seed(0 if case == "same batch" else rank)
for _ in range(8):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
if rank:
    import time
    time.sleep(1)
    open("saved", "w")
"""


@pytest.mark.parametrize("case", ["healthy", "same batch", "sharded"])
def test_one_report_covers_both_ranks_and_sets_the_exit_status(tmp_path, case):
    (tmp_path / "train.py").write_text(SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, "-m", "edgewise", "--json", "report.json", "train.py", case]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=300)
    report = json.loads((tmp_path / "report.json").read_text())
    is_buggy = case == "same batch"
    assert [finding["kind"] for finding in report["findings"]] == ["ranks disagree"] * is_buggy
    assert (bool(done.returncode), report["ok"]) == (is_buggy, case == "healthy"), report
    assert "stale gradients" in report["looked_for"]
    assert (tmp_path / "saved").exists(), "a finding must not cut another rank short"
