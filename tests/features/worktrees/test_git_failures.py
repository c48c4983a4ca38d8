"""When git itself fails or is killed, and when two runs want one repository."""

import shutil

import pytest

from tests.support.project import wait_until
from tests.support.repository import edits, landing, texts_in

HERE = ["--resume", "ci-parallel-results"]


def with_git_that(repo, when, does):
    script = f'#!/bin/sh\ncase "$*" in {when}) {does};; esac\nexec {shutil.which("git")} "$@"'
    repo.write("../bin/git", script).chmod(0o755)
    return {"PATH": f"{repo / '../bin'}:{repo.env['PATH']}"}


@pytest.mark.parametrize(
    ("when", "does", "said"),
    [
        (
            "*--check*) ;; *' apply '*",
            "echo error: No space left on device >&2; exit 1",
            "No space left",
        ),
        ("*' apply '*", "echo fatal: Out of memory >&2; exit 128", "Out of memory"),
        ("*' apply '*", "kill -KILL $$", "git apply failed"),
        ("*merge-tree*", "echo error: No space left on device >&2; exit 1", "No space left"),
    ],
)
def test_a_failure_of_git_is_no_conflict_that_could_be_tolerated(repo, when, does, said):
    plan = [edits("echo 1 > a.txt", "echo 2 > b.txt"), landing("all")]
    ran = repo.run(plan, env=with_git_that(repo, when, does))
    assert (ran.code, ran["land"]["error"]["code"], said in ran.error) == (1, "GIT_ERROR", True)
    assert (repo / "a.txt").read_text() == "a\n"


def test_two_runs_take_turns(repo):
    def start(name, check):
        repo.write(
            f"../{name}.yml", [edits(f"echo 1 > {name}.txt"), landing(check=check, commit=name)]
        )
        log = repo.write(f"../{name}.log", "")
        with log.open("w") as stderr:
            process = repo.start(
                "run", f"../{name}.yml", "--output-dir", f"../{name}", stderr=stderr
            )
        return process, log

    began, go = repo.path.parent / "began", repo.path.parent / "go"
    first, _ = start("a", f"touch {began}; until [ -e {go} ]; do sleep 0.01; done")
    wait_until(began.exists)
    second, log = start("b", "true")
    wait_until(lambda: "land waits for another run" in log.read_text())
    go.touch()
    assert [repo.finish(process).code for process in (first, second)] == [0, 0]
    assert (repo.git("log", "--format=%s"), repo.git("status", "-s")) == ("b\na\nwork\n", "")


@pytest.mark.parametrize(
    ("when", "lock"),
    [("*' update-ref '*", "refs/heads/main.lock"), ("*'update-index -q --refresh'*", "index.lock")],
)
def test_the_next_run_removes_a_lock_that_a_kill_left(repo, when, lock):
    plan = [edits("echo 1 >> a.txt"), landing(commit="Edit")]
    kill = f'[ -n "$GIT_INDEX_FILE" ] || {{ touch .git/{lock}; kill -KILL $PPID; exit; }}'
    assert repo.run(plan, env=with_git_that(repo, when, kill)).code == -9
    assert (repo.run(plan, *HERE).code, texts_in(repo.path)["a.txt"]) == (0, "a\n1\n")
    assert (repo.git("log", "--format=%s"), repo.git("status", "-s", "-uno")) == (
        "Edit\nwork\n",
        "",
    )
    assert not list(repo.path.glob(".git/**/*lock*"))
