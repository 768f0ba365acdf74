"""What actionlint does not check: who can reach the GPU runner, and what each job may rely on."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


def read(path):
    # This loader keeps the key `on` as text.
    return yaml.load(path.read_text(), yaml.BaseLoader)


WORKFLOWS = {path.stem: read(path) for path in ROOT.glob(".github/workflows/*")}
ACTIONS = {path.name: read(path / "action.yml") for path in ROOT.glob(".github/actions/*")}
JOBS = {
    f"{name}/{key}": (workflow, job)
    for name, workflow in sorted(WORKFLOWS.items())
    for key, job in workflow["jobs"].items()
    if "steps" in job
}
SESSIONS = {
    name: re.findall(r"nox -s (\w+)", str(job["steps"]))
    + job.get("strategy", {}).get("matrix", {}).get("session", [])
    for name, (_, job) in JOBS.items()
}


def actions_of(steps):
    return [step.get("uses", "").partition("@")[0] for step in steps]


def test_only_main_reaches_a_runner_of_our_own():
    # A named image, since a new `ubuntu-latest` drops programs and changes the compiler.
    assert [n for n, (_, job) in JOBS.items() if job["runs-on"] != "ubuntu-24.04"] == [
        "publish/gpu"
    ]
    workflow, job = JOBS["publish/gpu"]
    assert set(workflow["on"]) == {"push", "workflow_call", "workflow_dispatch"}
    assert job["if"].startswith("github.ref == 'refs/heads/main' && ")
    assert "||" not in job["if"]


def test_only_the_schedule_calls_publish_and_it_grants_what_those_jobs_ask_for():
    callers = [(w, job) for w in WORKFLOWS.values() for job in w["jobs"].values() if "uses" in job]
    ((workflow, job),) = callers
    assert (set(workflow["on"]), job["uses"]) == ({"schedule"}, "./.github/workflows/publish.yml")
    asked = [called["permissions"].items() for called in WORKFLOWS["publish"]["jobs"].values()]
    assert set(job["permissions"].items()) == set().union(*asked)


@pytest.mark.parametrize("name", JOBS)
def test_a_job_that_runs_code_can_only_read(name):
    workflow, job = JOBS[name]
    assert workflow["permissions"] == {}
    if name == "publish/deploy":
        assert job["permissions"] == {"id-token": "write", "pages": "write"}
        assert actions_of(job["steps"]) == ["actions/deploy-pages"]
    else:
        assert job["permissions"] == {"contents": "read"}
        assert job["steps"][0]["with"] == {"persist-credentials": "false"}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_sets_up_what_its_sessions_need(name):
    _, job = JOBS[name]
    assert "timeout-minutes" in job
    first = next((i for i, step in enumerate(job["steps"]) if "nox" in step.get("run", "")), 0)
    before = actions_of(job["steps"][:first])
    for session in SESSIONS[name]:
        assert f"\ndef {session}(session" in (ROOT / "noxfile.py").read_text()
        assert "./.github/actions/setup" in before
        assert session != "workflows" or "mamba-org/setup-micromamba" in before


@pytest.mark.parametrize("name", WORKFLOWS)
def test_a_schedule_that_github_turns_off_takes_no_other_trigger_with_it(name):
    triggers = set(WORKFLOWS[name]["on"])
    assert "schedule" not in triggers or triggers <= {"schedule", "workflow_dispatch"}


def test_a_fork_needs_no_variable_and_no_secret():
    used = re.findall(r"\b(?:vars|secrets)\.\w+", str(WORKFLOWS["pull-request"]))
    assert used == ["vars.TORCH_CPU_INDEX"]
    (makes_room,) = (s for s in ACTIONS["setup"]["runs"]["steps"] if "rm -rf" in s.get("run", ""))
    assert makes_room["if"].endswith(" && !env.PIP_EXTRA_INDEX_URL")


def test_setup_takes_a_runner_of_our_own_as_it_is():
    steps = ACTIONS["setup"]["runs"]["steps"]
    for step in (step for step in steps if "uses" in step or "sudo" in step["run"]):
        assert step["if"].partition(" && ")[0] == "runner.environment == 'github-hosted'"


def test_the_slow_checks_run_weekly_and_can_fail():
    weekly = [
        step.get("run")
        for workflow, job in JOBS.values()
        for timer in workflow["on"].get("schedule", ())
        if re.fullmatch(r"\d+ \d+ \* \* \d", timer["cron"])
        for step in job["steps"]
    ]
    assert {"nox -s bench -- opinfo --check", "nox -s models"} <= set(weekly)


@pytest.mark.parametrize(
    ("repository", "given", "expected"),
    [
        ("Owner/Guide", "", "https://owner.github.io/Guide/"),
        ("Owner/Owner.github.io", "", "https://owner.github.io/"),
        ("Owner/Guide", "https://example.org/$a b/", "https://example.org/$a b/"),
    ],
)
def test_the_build_is_told_its_addresses(repository, given, expected, tmp_path):
    (step,) = ACTIONS["addresses"]["runs"]["steps"]
    environment = {
        "PATH": os.environ["PATH"],
        "GITHUB_ENV": str(tmp_path / "env"),
        "GITHUB_REPOSITORY": repository,
        "GITHUB_REPOSITORY_OWNER": "Owner",
        "GITHUB_SERVER_URL": "https://example.com",
        "SITE_URL": given,
    }
    subprocess.run(["bash", "-euc", step["run"]], env=environment, check=True)
    assert (tmp_path / "env").read_text().splitlines() == [
        f"EDGEWISE_SITE_URL={expected}",
        f"EDGEWISE_REPOSITORY=https://example.com/{repository}",
    ]


def test_the_hosting_page_names_every_workflow_and_variable():
    page = (ROOT / "docs/contributing/hosting.md").read_text()
    names = [f"{name}.yml" for name in WORKFLOWS] + re.findall(r"vars\.(\w+)", str(WORKFLOWS))
    assert [name for name in names if f"`{name}`" not in page] == []
