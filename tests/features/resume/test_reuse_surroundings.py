"""A command's old pass never stands for a run with other files or variables."""

import pytest

from tests.support.server import in_turn

HERE = ["--resume", "ci-parallel-results"]
TESTS = [{"id": "tests", "run": 'for t in $(find . -name "*.sh"); do sh $t; done', "reuse": True}]


@pytest.fixture
def repo(project):
    project.write(".gitignore", "ignored\n")
    project.write("old.sh", "true")
    project.commit()
    return project


def in_own_repository(repo, directory):
    repo.write(f"{directory}/kept.sh", "true")
    for arguments in (["init", "-q"], ["add", "kept.sh"], ["commit", "-qm", "work"]):
        repo.git("-C", directory, *arguments)


@pytest.mark.parametrize(
    "path", ["new.sh", "draft.sh", "deep/new.sh", "clone/kept.sh", "clone/new.sh", "module/new.sh"]
)
def test_a_new_or_changed_untracked_test_is_run(repo, path):
    in_own_repository(repo, "module")
    repo.write(".gitmodules", '[submodule "module"]\npath = module\nurl = ./module\n')
    repo.commit()
    in_own_repository(repo, "clone")
    repo.write("draft.sh", "true")
    repo.run(TESTS)
    assert repo.run(TESTS, *HERE)["tests"]["reused"]
    repo.write(path, "exit 1")
    ran = repo.run(TESTS, *HERE)
    assert ran.code == 1
    assert "1 not reused: made with other inputs, environment variables or untracked" in ran.stderr


def test_ignored_files_the_plan_and_our_own_log_do_not_count(repo):
    repo.run(TESTS)
    repo.write("ignored", "new")
    with (repo / "log.txt").open("w") as log:
        ran = repo.run([*TESTS, {"run": "true"}], *HERE, stderr=log)
    assert ran["tests"]["reused"]


def test_an_untracked_file_that_an_earlier_step_writes_counts(repo):
    for code in (0, 3):
        (repo / "made.sh").unlink(missing_ok=True)
        plan = [{"run": f"echo exit {code} > made.sh"}, *TESTS]
        assert repo.run(plan, *HERE)["tests"]["exit_code"] == code


@pytest.mark.parametrize("is_tracked", [False, True])
def test_what_the_last_run_saved_does_not_prevent_reuse(repo, is_tracked):
    if is_tracked:
        repo.write("out/a", "old")
        repo.commit()
    plan = [
        {
            "for_each": list("ab"),
            "run": "echo {{ item }}",
            "save_to": "out/{{ item }}",
            "reuse": True,
        },
        *TESTS,
    ]
    repo.run(plan)
    assert repo.run(plan, *HERE).results["reused_count"] == 3


@pytest.mark.parametrize(
    ("script", "name", "is_reused"),
    [
        ("./deploy", "TARGET", False),
        ("./deploy", "GITHUB_RUN_ID", True),
        ("./deploy $GITHUB_RUN_ID", "GITHUB_RUN_ID", False),
        ("./deploy", "DEPLOY_TOKEN", True),
    ],
)
def test_inherited_variables_count_unless_they_are_volatile_or_secret(
    repo, script, name, is_reused
):
    repo.write("deploy", "#!/bin/sh").chmod(0o755)
    for value in ("1234567890", "9876543210"):
        ran = repo.run([{"run": script, "reuse": True}], *HERE, env={name: value})
    assert ran.only.get("reused", False) is is_reused


def test_a_request_depends_on_neither(repo, serve):
    server = serve(in_turn("ok"))
    for value in "12":
        repo.write("new", value)
        repo.run([{"http": server.url, "reuse": True}], *HERE, env={"TARGET": value})
    assert len(server.seen) == 1


def test_a_pass_that_was_stored_without_reuse_is_taken_only_if_no_job_came_before_it(repo):
    def plan(script, **keys):
        return [
            {"id": "first", "run": "true", **keys},
            {"run": script},
            {"id": "test", "run": "sh old.sh", **keys},
        ]

    repo.write("old.sh", "exit 1")
    repo.commit()
    assert repo.run(plan("echo true > old.sh")).code == 0
    repo.git("checkout", "--", ".")
    ran = repo.run(plan("true", reuse=True), *HERE)
    assert (ran["first"]["reused"], ran["test"]["exit_code"]) == (True, 1)


def test_an_input_counts_once_an_earlier_job_may_have_built_ignored_files_from_it(repo):
    steps = [{"run": "echo {{ inputs.v }} > ignored"}, {"run": "grep good ignored", "reuse": True}]
    plan = {"inputs": {"v": {}}, "steps": steps}
    assert [repo.run(plan, *HERE, "--input", f"v={v}").code for v in ("good", "bad")] == [0, 1]


@pytest.mark.parametrize("flag", ["--skip-worktree", "--assume-unchanged"])
def test_a_change_that_git_was_told_to_overlook_counts(repo, flag):
    repo.git("update-index", flag, "old.sh")
    repo.run(TESTS)
    repo.write("old.sh", "exit 1")
    assert repo.run(TESTS, *HERE).code == 1


def test_the_form_in_which_a_filter_has_left_a_file_counts(repo):
    repo.git("config", "filter.pointer.clean", "echo true")
    repo.write(".gitattributes", "old.sh filter=pointer")
    repo.git("add", "--renormalize", ".")
    repo.commit()
    repo.run(TESTS)
    repo.write("old.sh", "exit 1")
    assert repo.run(TESTS, *HERE).code == 1
