"""A worktree is the step's workspace, reaches no other, and is always removed."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.project import is_alive, wait_until
from tests.support.repository import edits, git_directory_of, leftovers_of, texts_in

UNTOUCHED = {"a.txt": "a\n", "b.txt": "b\n", "c.txt": "c\n"}
GIT = "git -c user.name=agent -c user.email=agent@example.com"


def test_items_see_only_their_own_edits(repo):
    ran = repo.run([edits(*(f"echo new > {name}.txt; sleep 0.2; cat ?.txt" for name in "ab"))])
    assert ran.only["output"] == ["new\nb\nc", "a\nnew\nc"]
    assert texts_in(repo.path) == UNTOUCHED


def test_it_starts_from_the_workspace_as_it_is_but_without_ignored_files(repo):
    repo.write(".gitignore", "*.log")
    repo.write("ignored.log", "x")
    repo.write("staged.txt", "x")
    repo.git("add", "staged.txt")
    earlier = {"run": "echo edited > a.txt; rm b.txt; touch untracked.txt"}
    ran = repo.run([earlier, edits("cat a.txt; ls; git status --short")])
    assert ran["edit"]["output"] == ["edited\na.txt\nc.txt\nplan.yml\nstaged.txt\nuntracked.txt"]
    assert ran["edit"]["results"][0]["changes"] == {"files": [], "patch_file": None}


def test_all_items_start_from_the_same_files(repo):
    loop = edits(f"echo later > {repo / 'a.txt'}", "cat a.txt", max_parallel=1)
    assert repo.run([loop]).only["output"] == ["", "a"]


def test_inside_it_is_the_workspace(repo):
    steps = [
        {"run": "mkdir sub; echo made > sub/new.md"},
        {"id": "glob", "for_each": {"glob": "sub/*.md"}, "run": "echo {{ item | read | trim }}"},
        {"run": "echo saved", "save_to": "saved.txt"},
        {"id": "where", "working_directory": "sub", "run": 'test "$PWD" = "$GITHUB_WORKSPACE/sub"'},
        {"run": 'test "$PWD" = {{ github.workspace }}'},
    ]
    ran = repo.run([{"worktree": True, "steps": steps}], env={"GITHUB_WORKSPACE": str(repo.path)})
    assert (ran.code, ran.only["steps"]["glob"]["output"]) == (0, ["made"])
    assert ran.only["changes"]["files"] == ["saved.txt", "sub/new.md"]
    assert texts_in(repo.path) == UNTOUCHED


def test_it_has_the_history_and_the_branches(repo):
    repo.git("tag", "v1")
    assert repo.run([edits("git log --format=%s main; git describe --tags main")]).only[
        "output"
    ] == ["work\nv1"]


def test_files_carry_over_from_a_failed_round(repo):
    step = {"worktree": True, "rounds": 3, "run": "echo x >> a.txt; test $(wc -l < a.txt) = 3"}
    result = repo.run([step]).only
    assert (result["status"], result["rounds"]) == ("completed", 2)


@pytest.mark.slow
def test_32_at_once_leave_the_users_repository_as_it_was(repo):
    repo.write("a.txt", "stashed")
    repo.git("stash")
    repo.write(".git/hooks/post-checkout", "#!/bin/sh\nexit 1").chmod(0o755)
    script = f"""
        git config core.hooksPath hooks-{{{{ item }}}}
        echo {{{{ item }}}} > a.txt && {GIT} stash -q && test $(git stash list | wc -l) = 1
        git checkout -qb work && git stash pop -q && {GIT} commit -qam work
        test "$(cat a.txt) $(git config core.hooksPath)" = "{{{{ item }}}} hooks-{{{{ item }}}}"
    """
    repo.write("plan.yml", [edits(for_each={"range": 32}, max_parallel=32, run=script)])
    before = git_directory_of(repo)
    for _ in range(int(os.environ.get("STRESS_REPEATS", "2"))):
        ran = repo.cli("run", "plan.yml")
        assert [one["changes"]["files"] for one in ran.only["results"]] == [["a.txt"]] * 32
        assert ran.code == 0, ran
    assert (git_directory_of(repo), leftovers_of(repo)) == (before, [])


def test_from_a_git_hook_a_job_still_gets_its_own_repository(repo):
    before = git_directory_of(repo)
    env = {"GIT_DIR": str(repo / ".git"), "GIT_INDEX_FILE": str(repo / ".git/index")}
    ran = repo.run([edits(f"echo new > a.txt; {GIT} commit -qam new")], env=env)
    assert (ran.code, git_directory_of(repo)) == (0, before)


@pytest.mark.parametrize("script", ["exit 1", "chmod -R a-w .", 'rm -rf "$PWD"', "rm -rf .git"])
def test_it_is_removed_when_its_item_ends(repo, script):
    loop = edits(f"pwd > {repo / 'where'}; {script}", tolerate="all")
    assert repo.run([loop, {"id": "gone", "run": 'test ! -e "$(cat where)"'}]).code == 0


def test_what_a_job_left_running_ends_with_its_worktree(repo):
    loop = edits(f"sleep 600 & echo $! > {repo / 'pids'}")
    assert repo.run([loop, {"run": '! ps -o stat= -p $(cat pids) | grep "[RS]"'}]).code == 0


def hanging(repo):
    return edits(*[f"echo $$ >> {repo / 'pids'}; sleep 600"] * 3)


def test_fail_fast_leaves_no_checkout(repo):
    failure = {"run": "until [ -e pids ]; do sleep 0.05; done; exit 1"}
    ran = repo.run([{"parallel": [hanging(repo), failure]}])
    assert (ran.code, leftovers_of(repo)) == (1, [])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_checkout(repo, number):
    process = repo.launch([hanging(repo)])
    pids = repo.pids(count=3)
    process.send_signal(number)
    repo.finish(process)
    wait_until(lambda: not leftovers_of(repo) and not any(map(is_alive, pids)))


def test_if_the_guardian_is_killed_too_the_next_run_removes_the_checkouts(repo):
    process = repo.launch([hanging(repo)])
    pids = repo.pids(count=3)
    children = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True).stdout.split()
    process.send_signal(signal.SIGSTOP)
    for pid in map(int, children):
        (os.killpg if pid in pids else os.kill)(pid, signal.SIGKILL)
    process.kill()
    repo.finish(process)
    assert list(Path(repo.env["TMPDIR"]).rglob("a.txt"))
    repo.run([edits("true")])
    assert leftovers_of(repo) == []


def test_the_losers_of_a_race_are_gone_and_an_idle_member_does_not_win(repo):
    loser = f"echo $$ > {repo / 'pids'}; echo lost > b.txt; sleep 600"
    winner = f"until [ -e {repo / 'pids'} ]; do sleep 0.05; done; sleep 0.5; echo won > a.txt"
    steps = [
        edits("true", loser, winner, first=1),
        {"run": "! kill -0 $(cat pids); rm pids"},
        {"apply": "edit"},
    ]
    ran = repo.run(steps)
    assert [one["error"] and one["error"]["code"] for one in ran["edit"]["results"]] == [
        "NO_CHANGES",
        "CANCELLED",
        None,
    ]
    assert (ran.code, texts_in(repo.path)) == (0, {**UNTOUCHED, "a.txt": "won\n"})


def test_copy_and_link_bring_ignored_paths_that_are_never_in_the_patch(repo):
    repo.write(".gitignore", ".env*\nnode_modules/\n")
    repo.write(".env.test", "private")
    repo.write("node_modules/x/index.js", "shared")
    script = "cat .env.test node_modules/x/index.js; echo own > .env.test; touch node_modules/y; git add -A"
    worktree = {"copy": [".env*", "missing"], "link": "node_modules"}
    (result,) = repo.run([edits(script, worktree=worktree)]).only["results"]
    assert (result["response"], result["changes"]["files"]) == ("privateshared", [])
    assert ((repo / ".env.test").read_text(), (repo / "node_modules/y").exists()) == (
        "private",
        True,
    )


@pytest.mark.parametrize("how", ["copy", "link"])
def test_a_directory_with_tracked_files_gets_its_ignored_ones(repo, how):
    repo.write(".gitignore", "*.db\n")
    repo.write("data/inner/.gitkeep", "")
    repo.write("data/inner/a.db", "rows")
    step = edits("cat data/inner/a.db; touch data/new", worktree={how: "data"})
    (result,) = repo.run([step]).only["results"]
    assert (result["response"], result["changes"]["files"]) == ("rows", ["data/new"])


def test_our_own_directories_are_in_no_worktree_and_no_patch(repo):
    script = "ls; mkdir out old; touch out/x old/x"
    repo.run([{"run": "true"}], "--output-dir", "old")
    (result,) = repo.run([edits(script)], "--output-dir", "out", "--resume", "old").only["results"]
    assert (result["response"].split(), result["changes"]["files"]) == (
        [*UNTOUCHED, "plan.yml"],
        [],
    )


def test_a_worktree_can_hold_worktrees(repo):
    inner = [
        edits("echo 1 > a.txt", "echo 2 > b.txt"),
        {"apply": "edit"},
        {"run": "cat a.txt b.txt > c.txt"},
    ]
    assert (
        repo.run([{"id": "outer", "worktree": True, "steps": inner}, {"apply": "outer"}]).code == 0
    )
    assert texts_in(repo.path) == {"a.txt": "1\n", "b.txt": "2\n", "c.txt": "1\n2\n"}


def test_outside_a_repository_it_says_so(project):
    assert (
        "GIT_ERROR: `worktree` and `apply` need a git repository"
        in project.run([edits("true")]).error
    )


def test_a_git_that_is_too_old_is_named(repo):
    repo.write("../bin/git", "#!/bin/sh\necho git version 2.30.2").chmod(0o755)
    ran = repo.run([edits("true")], env={"PATH": f"{repo / '../bin'}:{repo.env['PATH']}"})
    assert "need git 2.38 or later, and this is git version 2.30.2" in ran.error


def test_a_sparse_checkout_gives_a_worktree_of_the_files_that_it_has(repo):
    for name in ("src/x", "docs/x"):
        repo.write(name, "old\n")
    repo.commit()
    repo.git("sparse-checkout", "set", "--sparse-index", "src")
    ran = repo.run([edits("ls -d */ > src/x"), {"apply": {"from": "edit", "commit": "Edit"}}])
    assert (ran.code, (repo / "docs").exists(), repo.git("status", "-s", "-uno")) == (0, False, "")
    assert repo.git("show", "HEAD:src/x", "HEAD:docs/x") == "src/\nold\n"
