"""What actionlint does not check: who can reach the GPU runner, and what each job may rely on."""

import os
import re
import runpy
import shlex
import subprocess
import tomllib
from importlib import import_module
from pathlib import Path
from unittest import mock

import nox
import pytest
import yaml

from tests.benchmarks.__main__ import QUICK, SLOW
from tests.cases.casebook import Case, cases_about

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


def nox_calls(job):
    """The session and the arguments of each call of nox, for each row of the job's matrix."""
    rows = job.get("strategy", {}).get("matrix", {}).get("session", [""])
    lines = [
        step.get("run", "").replace("${{ matrix.session }}", row)
        for row in rows
        for step in job["steps"]
    ]
    return calls_in("\n".join(lines))


def calls_in(script):
    calls = re.findall(r"nox -s ([\w-]+)(?: -- (.*))?", script)
    return [(session, tuple(shlex.split(arguments))) for session, arguments in calls]


def calls_of(*workflows):
    """Without the GPU runner's, since there may be none."""
    return {
        call
        for name, (_, job) in JOBS.items()
        if name.partition("/")[0] in workflows and name != "publish/gpu"
        for call in nox_calls(job)
    }


def actions_of(steps):
    return [step.get("uses", "").partition("@")[0] for step in steps]


@pytest.fixture
def sessions(monkeypatch):
    """The functions of the noxfile by their names in nox, which is left without them."""
    found = {}

    def register(function=None, name=None, **options):
        if function is None:
            return lambda function: register(function, name)
        return found.setdefault(name or function.__name__, function)

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(nox, "session", register)
    monkeypatch.setattr(nox, "options", mock.Mock())
    monkeypatch.setattr(nox, "needs_version", None)
    runpy.run_path("noxfile.py")
    return found


def commands_of(sessions, calls):
    """What those calls of nox would run."""
    for name, arguments in calls:
        session = mock.MagicMock(posargs=list(arguments), venv_backend="none")
        session.create_tmp.return_value = "tmp"
        sessions["shared"](session)
        sessions[name](session)
        yield from (call.args for call in session.run.call_args_list)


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
def test_a_job_sets_up_what_its_sessions_need(name, sessions):
    _, job = JOBS[name]
    assert "timeout-minutes" in job
    first = next((i for i, step in enumerate(job["steps"]) if "nox" in step.get("run", "")), 0)
    before = actions_of(job["steps"][:first])
    for session, _ in nox_calls(job):
        assert session in sessions
        assert "./.github/actions/setup" in before
        assert session != "workflows" or "mamba-org/setup-micromamba" in before
        if session == "standin":
            assert "|| 'https://download.pytorch.org/whl/cpu'" in job["env"]["PIP_EXTRA_INDEX_URL"]


@pytest.mark.parametrize("name", WORKFLOWS)
def test_a_schedule_that_github_turns_off_takes_no_other_trigger_with_it(name):
    triggers = set(WORKFLOWS[name]["on"])
    assert "schedule" not in triggers or triggers <= {"schedule", "workflow_dispatch"}


def test_a_fork_needs_no_variable_and_no_secret():
    used = re.findall(r"\b(?:vars|secrets)\.\w+", str(WORKFLOWS["pull-request"]))
    assert set(used) == {"vars.TORCH_CPU_INDEX"}
    (makes_room,) = (s for s in ACTIONS["setup"]["runs"]["steps"] if "rm -rf" in s.get("run", ""))
    assert makes_room["if"].endswith(" && !env.PIP_EXTRA_INDEX_URL")


def test_setup_takes_a_runner_of_our_own_as_it_is():
    steps = ACTIONS["setup"]["runs"]["steps"]
    for step in (step for step in steps if "uses" in step or "sudo" in step["run"]):
        assert step["if"].partition(" && ")[0] == "runner.environment == 'github-hosted'"


def test_the_slow_checks_run_weekly_and_can_fail():
    (timer,) = WORKFLOWS["weekly"]["on"]["schedule"]
    assert re.fullmatch(r"\d+ \d+ \* \* \d", timer["cron"])
    slow = {("bench", ("opinfo", "--check")), ("models", ()), ("sweeps", ()), ("standin", ())}
    assert slow <= calls_of("weekly")
    assert "continue-on-error" not in str(WORKFLOWS)


def test_the_weekly_job_installs_the_releases_whose_bugs_are_claimed():
    # With any other release those claims are not run, and the job would still pass.
    assert ("library-bugs", ()) in calls_of("weekly")
    page = (ROOT / "docs/reference/library-bugs.md").read_text()
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
    assert set(re.findall(r'only_with\("(\S+==\S+)"\)', page)) == set(groups["library-bugs"])


def test_every_session_is_in_a_workflow(sessions):
    # Two are environments for the others, and `docs` runs the doctests.
    called = {"shared", "gpu", "doctests"} | {session for session, _ in calls_of(*WORKFLOWS)}
    assert set(sessions) == called


def test_the_ci_script_runs_what_a_pull_request_does():
    script = re.sub(r".*--install-only", "", (ROOT / ".ci/run").read_text())
    assert set(calls_in(script)) == calls_of("pull-request")


def files_run_by(commands, pytestconfig):
    ignored = re.findall(r"--ignore=(\S+)", " ".join(pytestconfig.getini("addopts")))
    files = set()
    for command in (command for command in commands if "pytest" in command):
        named = [Path(word) for word in command if word.startswith("tests/")]
        for path in named or map(Path, pytestconfig.getini("testpaths")):
            inside = {f for f in path.rglob("test_*.py") if not any(map(f.is_relative_to, ignored))}
            files |= {path} if path.is_file() else inside
    return files


def test_every_file_of_tests_is_in_a_workflow(sessions, pytestconfig):
    run = files_run_by(commands_of(sessions, calls_of(*WORKFLOWS)), pytestconfig)
    assert run == set(Path("tests").rglob("test_*.py"))


def test_every_file_that_ci_may_sample_is_run_whole_each_week(sessions, pytestconfig):
    sampled = files_run_by(commands_of(sessions, calls_of("pull-request")), pytestconfig)
    weekly = commands_of(sessions, calls_of("weekly"))
    assert sampled == files_run_by((c for c in weekly if "--whole-sweeps" in c), pytestconfig)


def test_every_benchmark_is_in_a_workflow():
    asked = [set(words) - {"--check"} for name, words in calls_of("weekly") if name == "bench"]
    assert set().union(*(names or QUICK for names in asked)) == {*QUICK, *SLOW}


def cases_tried_in(path):
    module = import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    tests = [test for name, test in vars(module).items() if name.startswith("test_")]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", ())]
    rows = [row for mark in marks if mark.name == "parametrize" for row in mark.args[1]]
    values = [value for row in rows for value in getattr(row, "values", [row])]
    return {value.build for value in values if isinstance(value, Case)}


def test_every_known_case_is_in_a_test():
    files = [path for path in ROOT.glob("tests/**/test_*.py") if "cases_about(" in path.read_text()]
    tried = set().union(*map(cases_tried_in, files))
    for path in ROOT.glob("tests/cases/*_*.py"):
        topic, _, framework = path.stem.rpartition("_")
        cases = cases_about(topic, [framework])
        assert [case.name for case in cases if case.build not in tried] == []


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
