"""Each directory in stored/ was written by a release. Every later release must open it whole."""

import json
import shutil
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from ci_parallel.store.json_schema import RESULTS_SCHEMA, TURN_LOG_SCHEMA
from tests.support.repository import texts_in
from tests.support.server import echo

STORED = Path(__file__).parent / "stored/version-1"
RUNS = sorted(str(log.parent.relative_to(STORED)) for log in STORED.rglob("turn-log.jsonl"))
EDITED = {f"{name}.txt": f"{name}\ndone\n" for name in "abc"}


@pytest.fixture
def network(project, serve):
    """Receives every request, since the stored plans name hosts that do not exist."""
    proxy = serve(echo)
    project.env["HTTP_PROXY"] = proxy.url
    return proxy


def check_out(project, name):
    """The empty commit that the runs were made on, with a copy of one run in `stored`."""
    project.commit()
    shutil.copytree(STORED / name, project / "stored")
    shutil.copy(STORED / name / "plan.yml", project.path)


def resume(project):
    return project.cli("run", "plan.yml", "--resume", "stored", "--output-dir", "stored")


def what_ran(project):
    log = project.path.parent / "ran"
    return sorted(log.read_text().splitlines()) if log.exists() else []


@pytest.mark.parametrize("name", RUNS)
def test_the_files_match_todays_schemas(name):
    for line in (STORED / name / "turn-log.jsonl").read_bytes().splitlines():
        Draft202012Validator(TURN_LOG_SCHEMA).validate(json.loads(line))
    for results in (STORED / name).glob("results.json"):
        Draft202012Validator(RESULTS_SCHEMA).validate(json.loads(results.read_bytes()))


@pytest.mark.parametrize(
    ("name", "said"),
    [("completed", "4 jobs: 4 completed"), ("killed", "8 completed"), ("shards/2", "1 failed")],
)
def test_the_timeline_opens(project, name, said):
    assert said in project.cli("log", STORED / name).stdout


@pytest.mark.parametrize(
    ("name", "commands"), [("completed", []), ("commands", ["binary", "one", "two words"])]
)
def test_a_finished_run_is_resumed_without_a_request_or_an_agent(project, network, name, commands):
    """Its commands run again, since it does not say which variables they had."""
    check_out(project, name)
    ran = resume(project)
    assert network.seen == []
    assert what_ran(project) == commands
    for step_id, result in json.loads((STORED / name / "results.json").read_bytes())[
        "steps"
    ].items():
        for field in ("status", "response", "output", "usage"):
            assert ran[step_id][field] == result[field]


def test_a_killed_run_sends_only_the_prompt_that_had_no_answer(project, network):
    check_out(project, "killed")
    ran = resume(project)
    assert [seen.prompt for seen in network.seen] == ["last 3"]
    assert ran["pages"]["output"] == ["re: a 0", "re: b 1", "re: café 2", "re: last 3"]


def test_shards_merge_without_running_anything(project):
    check_out(project, "shards")
    ran = project.cli("merge", "plan.yml", "stored")
    assert what_ran(project) == []
    assert ran.results["status"] == "completed"
    assert ran.results["outputs"] == {"passed": ["1", "2", "3", "5"]}


def check_out_workspace(project, name, run):
    """The files that the runs were made on, with a copy of one run beside the repository.

    Returns a function that lists the agents' calls.
    """
    shutil.copytree(STORED / name / "workspace", project.path, dirs_exist_ok=True)
    project.commit()
    shutil.copytree(STORED / name / run, project / "../stored")
    calls = project.write("../calls", "")
    project.env["CALLS"] = str(calls)
    return lambda: calls.read_text().split()


def test_a_run_killed_while_an_agent_worked_starts_only_that_agent(project, network):
    calls = check_out_workspace(project, "edits", "killed-editing")
    ran = project.cli("run", "plan.yml", "--resume", "../stored")
    assert (ran.code, network.seen, calls()) == (0, [], ["src/c.txt"])
    assert texts_in(project / "src") == EDITED
    assert ran["notes"]["output"] == ["re: Describe a", "re: Describe b"]
    assert [item["rounds"] for item in ran["fix"]["results"]] == [1, 2, 1]


def test_a_run_killed_after_its_apply_calls_no_model_and_no_agent_on_a_new_checkout(
    project, network
):
    calls = check_out_workspace(project, "edits", "killed-after-apply")
    for _ in range(2):
        project.git("checkout", "--", ".")
        ran = project.cli("run", "plan.yml", "--resume", "../stored", "--output-dir", "../stored")
        assert (ran.code, network.seen, calls()) == (0, [], [])
        assert texts_in(project / "src") == EDITED


def test_a_run_killed_after_its_apply_applies_nothing_twice(project, network):
    calls = check_out_workspace(project, "edits", "killed-after-apply")
    project.git("apply", "../stored/patches/land.patch")
    ran = project.cli("run", "plan.yml", "--resume", "../stored")
    # The agent that reads the workspace is asked again, since that holds other code.
    assert (ran.code, network.seen, calls()) == (0, [], ["reader"])
    assert texts_in(project / "src") == EDITED


def test_shards_with_patches_and_artifacts_merge_without_a_model_or_an_agent(project, network):
    calls = check_out_workspace(project, "builds", "shards")
    ran = project.cli("merge", "plan.yml", "../stored")
    assert (ran.code, network.seen, calls()) == (0, [], [])
    assert texts_in(project / "src") == EDITED
    assert ran["pack"]["response"] == "built a\nbuilt b\nbuilt c"
    assert (project / "dist/b").stat().st_mode & 0o100


def test_shards_with_patches_resume_without_a_model_or_an_agent(project, network):
    calls = check_out_workspace(project, "builds", "shards")
    ran = project.cli("run", "plan.yml", "--resume", "../stored")
    assert (ran.code, network.seen, calls()) == (0, [], [])
    assert texts_in(project / "src") == EDITED


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_patch_of_files_whose_line_endings_git_converts_is_reused(project, is_applied):
    """The stored patch has LF, as the files have in git."""
    shutil.copy(STORED / "crlf/plan.yml", project.path)
    shutil.copytree(STORED / "crlf/run", project / "../stored")
    project.write(".gitattributes", "*.bat text eol=crlf\n")
    project.write("old.bat", b"one\r\n")
    project.commit()
    expected = {"old.bat": b"one\r\ntwo\r\n", "new.bat": b"two\r\n"}
    for name, content in expected.items() if is_applied else ():
        project.write(name, content)
    calls = project.path.parent / "calls"
    for _ in range(2):
        options = ("--resume", "../stored", "--output-dir", "../stored")
        ran = project.cli("run", "plan.yml", *options, env={"CALLS": calls})
        assert (ran.code, calls.exists()) == (0, False)
        assert {name: (project / name).read_bytes() for name in expected} == expected
