"""What is applied has passed `check` in the workspace itself."""

import subprocess
import sys

import pytest

from tests.support.repository import codes_of, edits, landing, texts_in

HERE = ["--resume", "ci-parallel-results"]
UNTOUCHED = {"a.txt": "a\n", "b.txt": "b\n", "c.txt": "c\n"}
EDITS = edits("echo 1 > a.txt; rm b.txt; mkdir d; touch d/new")


def only_in(repo, script):
    return f'[ "$PWD" != {repo.path} ] || {{ {script}; }}'


def test_tests_that_import_the_installed_workspace_let_no_broken_patch_in(repo):
    repo.write("src/shop.py", "PRICE = 1\n")
    repo.write(".gitignore", "__pycache__\n")
    # As `pip install -e .` leaves it, for a Python that is not the one on PATH.
    repo.write("../site/shop.pth", str(repo / "src"))
    test = f"import site; site.addsitedir('{repo.path.parent}/site'); import shop; exit(shop.PRICE != 1)"
    steps = [
        edits("echo fine > a.txt", "echo 'PRICE = 22' > src/shop.py"),
        landing("all", check=f'{sys.executable} -c "{test}"', commit="Edit"),
    ]
    ran = repo.run(steps)
    assert ran.error.startswith(
        "CHECK_FAILED: the change is undone, since in the workspace `check` fails"
    )
    assert "`pip install -e .`" in ran.error
    assert "set PYTHONPATH in the plan's" in ran.error
    assert (repo.git("status", "-s", "-uno"), repo.git("log", "--format=%s")) == ("", "work\n")

    ran = repo.run({"env": {"PYTHONPATH": "src"}, "steps": steps})
    assert (ran.code, codes_of(ran["land"])) == (0, ["completed", "CHECK_FAILED"])


@pytest.mark.parametrize("ending", ["false", "kill $PPID; sleep 600"])
def test_the_change_is_undone_and_uncommitted_work_comes_back(repo, ending):
    repo.write("a.txt", "mine\n")
    ran = repo.run([EDITS, landing(check=only_in(repo, ending))])
    assert (ran.code != 0, texts_in(repo.path)) == (True, {**UNTOUCHED, "a.txt": "mine\n"})
    assert not (ran.directory / "patches/land.patch").exists()


def test_a_file_that_was_edited_meanwhile_is_not_undone(repo):
    ran = repo.run([EDITS, landing(check=only_in(repo, "echo mine >> a.txt; false"))])
    assert texts_in(repo.path) == {**UNTOUCHED, "a.txt": "1\nmine\n"}
    assert "land is not undone in a.txt, which changed after it was applied" in ran.stderr


@pytest.mark.parametrize("commits", [False, True])
def test_work_on_top_of_a_killed_apply_is_never_undone(repo, commits):
    script = "[ -e ../killed ] || { touch ../killed; kill -KILL $PPID; }"
    repo.run([EDITS, landing(check=only_in(repo, script))])
    repo.commit() if commits else repo.write("d/new", "mine")
    before = texts_in(repo.path)
    ran = repo.run([edits("true"), landing()])
    assert (texts_in(repo.path), "Its change stays, since" in ran.stderr) == (before, True)


@pytest.mark.parametrize("directory", ["src", "."])
def test_a_worktree_imports_its_own_code_after_an_editable_install(repo, directory):
    """The files in `site` are those that pip leaves for a `src` layout and for a flat one."""
    repo.write(f"{directory}/shop.py", "PRICE = 1\n")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", repo / ".venv"], check=True)
    repo.write(".gitignore", ".venv\n__pycache__\n")
    (site,) = repo.path.glob(".venv/lib/python*/site-packages")
    origin = {"url": repo.path.as_uri(), "dir_info": {"editable": True}}
    repo.write(site / "shop-1.dist-info/direct_url.json", origin)
    if directory == "src":
        repo.write(site / "shop.pth", str(repo / "src"))
    price = "python3 -P -c 'import shop; print(shop.PRICE)'"
    ran = repo.run(
        [{"worktree": True, "run": f"echo 'PRICE = 22' > {directory}/shop.py; {price}"}],
        env={"PATH": f"{repo / '.venv/bin'}:{repo.env['PATH']}"},
    )
    assert ran.only["response"] == "22"


def test_a_timeout_undoes_it_too(repo):
    ran = repo.run([EDITS, {**landing(check=only_in(repo, "sleep 600")), "timeout": 2}])
    assert (ran["land"]["error"]["code"], texts_in(repo.path)) == ("TIMEOUT", UNTOUCHED)


@pytest.mark.parametrize("options", [HERE, []])
def test_after_a_kill_the_next_run_undoes_it_first(repo, options):
    script = "touch report; [ -e ../killed ] || { touch ../killed; kill -KILL $PPID; }; false"
    plan = [EDITS, landing(check=only_in(repo, script))]
    assert (repo.run(plan).code, (repo / "a.txt").read_text()) == (-9, "1\n")
    ran = repo.run(plan, *options)
    assert "land was killed before it had finished, so its change is undone" in ran.stderr
    assert (ran.code, texts_in(repo.path)) == (1, {**UNTOUCHED, "report": ""})
    assert ran["edit"]["results"][0].get("reused", False) == bool(options)


def test_a_check_that_needs_a_clean_status_passes_once_it_stages_the_files(repo):
    ran = repo.run([EDITS, landing(check="git diff --exit-code")])
    assert (ran.code, "start it with `git add -A`" in ran.error) == (1, True)
    assert repo.run([EDITS, landing(check="git add -A; git diff --exit-code")]).code == 0
