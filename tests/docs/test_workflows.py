"""What actionlint does not check: who can reach the GPU runner, and what each job may do."""

from pathlib import Path

import pytest
import yaml

FOLDER = Path(__file__).parents[2] / ".github" / "workflows"
# This loader keeps the key `on` as text.
WORKFLOWS = {p.stem: yaml.load(p.read_text(), yaml.BaseLoader) for p in FOLDER.iterdir()}
JOBS = {
    f"{name}/{key}": (workflow, job)
    for name, workflow in sorted(WORKFLOWS.items())
    for key, job in workflow["jobs"].items()
}


def test_only_main_reaches_a_runner_of_our_own():
    assert [n for n, (_, job) in JOBS.items() if job["runs-on"] != "ubuntu-latest"] == [
        "publish/gpu"
    ]
    workflow, job = JOBS["publish/gpu"]
    assert set(workflow["on"]) == {"push", "schedule", "workflow_dispatch"}
    assert job["if"].startswith("github.ref == 'refs/heads/main' && ")
    assert "||" not in job["if"]


@pytest.mark.parametrize("name", JOBS)
def test_a_job_that_runs_code_can_only_read(name):
    workflow, job = JOBS[name]
    assert workflow["permissions"] == {}
    if name == "publish/deploy":
        assert job["permissions"] == {"id-token": "write", "pages": "write"}
        assert [step["uses"].partition("@")[0] for step in job["steps"]] == ["actions/deploy-pages"]
    else:
        assert job["permissions"] == {"contents": "read"}
        assert job["steps"][0]["with"] == {"persist-credentials": "false"}
