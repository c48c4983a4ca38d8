"""A patch is exact, and holds only what it may."""

import shutil
import subprocess

import pytest

from tests.support.project import Project
from tests.support.repository import edits, files_in, landing, texts_in

GIT = "git -c user.name=agent -c user.email=agent@example.com"
CHANGES = {
    "CRLF": r"printf 'one\r\nchanged\r\n' > crlf.txt; printf 'no end\r' > new.txt",
    "Latin-1": r"printf 'caf\351 cr\350me\n' > latin.txt",
    "binary": r"printf '\0\377\r\n\0' >> data.bin; head -c 300000 /dev/zero > zeros.bin",
    "modes": "chmod +x latin.txt; chmod -x tool.sh",
    "links": "ln -sfn data.bin link; ln -s /nowhere dangling; rm crlf.txt; ln -s src crlf.txt",
    "renames": "mkdir lib; mv src/code.py lib/; git mv tool.sh run.sh",
    "deletions": "rm -r src data.bin link",
    "empty files": ": > latin.txt; touch empty",
    "file and directory": "rm -r src latin.txt; echo x > src; mkdir latin.txt; echo y > latin.txt/y",
    "odd names": r"""for name in 'a b' '-x' 'q"uote' 'é' '*' ':(top)' 'back\slash' $'tab\t' $'line\nbreak' $'\351'; do echo x > "./$name"; done""",
    "its own commits": f"echo 1 > one; git add one; {GIT} commit -qm 1; git checkout -qb other; git rm -q data.bin; {GIT} commit -qm 2; echo 3 > three",
}


def fill(project):
    project.write("crlf.txt", b"one\r\ntwo\r\n")
    project.write("latin.txt", b"caf\xe9\n")
    project.write("data.bin", bytes(range(256)))
    project.write("src/code.py", "".join(f"line {number}\n" for number in range(20)))
    project.write("tool.sh", "true\n").chmod(0o755)
    (project / "link").symlink_to("crlf.txt")
    project.commit()


def twin_of(project, name, script):
    """A copy of the project, in which the script has run with no worktree."""
    shutil.copytree(project.path, twin := project.path.parent / name, symlinks=True)
    subprocess.run(["bash", "-ec", script], cwd=twin, env=project.env, check=True)
    return twin


@pytest.mark.parametrize("change", CHANGES)
def test_a_patch_gives_the_very_same_files(project, change):
    fill(project)
    expected = files_in(twin_of(project, "expected", CHANGES[change]))
    patch = project / "ci-parallel-results/patches/edit.0.patch"
    twin = twin_of(project, "patched", "true")

    ran = project.run([edits(CHANGES[change]), landing()])
    assert (ran.code, files_in(project.path)) == (0, expected)
    subprocess.run(["git", "apply", patch], cwd=twin, check=True, capture_output=True)
    assert files_in(twin) == expected


def test_line_endings_that_git_converts_stay_as_they_were(project):
    project.write(".gitattributes", "*.txt text eol=crlf")
    fill(project)
    project.run([edits(r"printf 'three\r\n' >> crlf.txt"), landing()])
    assert (project / "crlf.txt").read_bytes() == b"one\r\ntwo\r\nthree\r\n"


def test_the_users_diff_settings_do_not_change_a_patch(repo):
    repo.write(
        "../gitconfig",
        "[diff]\nnoprefix = true\nexternal = false\ncontext = 0\n[color]\nui = always\n[apply]\nwhitespace = fix",
    )
    ran = repo.run(
        [edits("echo 'spaces  ' > a.txt"), landing()],
        env={"GIT_CONFIG_GLOBAL": str(repo / "../gitconfig")},
    )
    assert (ran.code, (repo / "a.txt").read_text()) == (0, "spaces  \n")


def test_from_a_shallow_clone(repo):
    repo.commit()
    repo.git("clone", "-q", "--depth", "1", repo.path.as_uri(), "../shallow")
    clone = Project(repo.path.parent / "shallow")
    ran = clone.run(
        [edits("git log --format=%s > a.txt", "echo 2 > b.txt"), landing(commit="Edit")]
    )
    assert (ran.code, clone.git("log", "--format=%s")) == (0, "Edit\nEdit\nwork\n")
    assert (clone / "b.txt").read_text() == "2\n"


def test_from_a_linked_worktree_of_the_users(repo):
    repo.git("worktree", "add", "-q", "../linked")
    linked = Project(repo.path.parent / "linked")
    assert linked.run([edits("echo 1 > a.txt"), landing(commit="Edit")]).code == 0
    assert (linked.git("show", "HEAD:a.txt"), repo.git("show", "HEAD:a.txt")) == ("1\n", "a\n")


def test_from_a_subdirectory(repo):
    repo.write("app/x.txt", "x\n")
    repo.commit()
    ran = Project(repo / "app").run([edits("echo 1 > x.txt; echo 2 > ../a.txt"), landing()])
    assert ran["land"]["changes"]["files"] == ["../a.txt", "x.txt"]
    assert [(repo / name).read_text() for name in ("app/x.txt", "a.txt")] == ["1\n", "2\n"]


def test_in_a_repository_with_no_commit_yet(project):
    project.git("init", "-q")
    project.write("a.txt", "a\n")
    assert project.run([edits("echo 1 >> a.txt"), landing()]).code == 0
    assert texts_in(project.path) == {"a.txt": "a\n1\n"}


def test_with_a_dirty_tree_the_users_own_changes_stay_as_they_were(repo):
    repo.write("a.txt", "staged\n")
    repo.git("add", "a.txt")
    repo.write("a.txt", "unstaged\n")
    repo.write("new.txt", "untracked\n")
    (repo / "c.txt").unlink()
    repo.run([edits("echo 1 >> a.txt", "echo 2 >> new.txt"), landing()])
    assert texts_in(repo.path) == {
        "a.txt": "unstaged\n1\n",
        "b.txt": "b\n",
        "new.txt": "untracked\n2\n",
    }
    assert repo.git("show", ":a.txt") == "staged\n"


@pytest.fixture
def with_submodule(repo):
    (repo.path.parent / "library").mkdir()
    library = Project(repo.path.parent / "library")
    library.write("lib.txt", "lib\n")
    library.commit()
    repo.git(
        "-c", "protocol.file.allow=always", "submodule", "add", "-q", str(library.path), "vendor"
    )
    repo.commit()
    return repo


def test_a_submodule_is_there_as_it_is_checked_out(with_submodule):
    with_submodule.write("vendor/lib.txt", "edited\n")
    ran = with_submodule.run(
        [edits("cp vendor/lib.txt a.txt"), landing(check="cmp a.txt vendor/lib.txt")]
    )
    assert (ran["land"]["changes"]["files"], (with_submodule / "a.txt").read_text()) == (
        ["a.txt"],
        "edited\n",
    )


@pytest.mark.parametrize("script", ["echo x > vendor/lib.txt", "touch vendor/new", "rm -rf vendor"])
def test_a_change_in_a_submodule_is_refused(with_submodule, script):
    assert with_submodule.run([edits(script)]).error == (
        "PATCH_REFUSED: the submodule vendor has changed, which a patch cannot hold"
    )


def test_a_new_repository_within_is_refused(repo):
    assert (
        "PATCH_REFUSED: sub/ is a git repository"
        in repo.run([edits("git init -q sub; touch sub/x")]).error
    )


def test_a_failed_item_keeps_its_patch(repo):
    ran = repo.run([edits("echo new > a.txt; exit 1")])
    changes = ran.only["results"][0]["changes"]
    assert changes == {"files": ["a.txt"], "patch_file": "patches/edit.0.patch"}
    assert "+new\n" in (ran.directory / changes["patch_file"]).read_text()


def test_templates_see_the_changes(repo):
    edit = {"id": "edit", "worktree": True, "run": "echo new > a.txt"}
    show = "echo {{ step.edit.changes.files }}; printf %s {{ step.edit.changes.patch }} | cmp - {{ step.edit.changes.patch_file }}"
    assert repo.run([edit, {"id": "show", "run": show}])["show"]["response"] == "a.txt"


def test_an_assertion_sees_the_changes(repo):
    step = edits(
        "touch x", "touch x y", tolerate="all", **{"assert": "result.changes.files | length == 1"}
    )
    assert [one["status"] for one in repo.run([step]).only["results"]] == ["completed", "failed"]


@pytest.mark.parametrize(
    ("worktree", "path", "refusal"),
    [
        ({"allow": "src/**"}, "src/.hidden/x", None),
        ({"allow": "src"}, "src/x", None),
        ({"allow": ["*.md", "src/*.{py,ts}"]}, "src/x.ts", None),
        ({"allow": "{{ item }}"}, "app/[id].ts", None),
        ({"allow": "src/**"}, "src2/x", "`allow` does not cover src2/x"),
        ({"allow": "*.md"}, "docs/x.md", "`allow` does not cover docs/x.md"),
        ({"allow": []}, "x", "`allow` does not cover x"),
        ({"deny": "**/test_*"}, "a/test_x.py", "`deny` forbids changes to a/test_x.py"),
        ({"deny": "app/[id]/**"}, "app/[id]/x", "`deny` forbids changes to app/[id]/x"),
        ({"deny": "/tests"}, "tests/x", "`deny` forbids changes to tests/x"),
        ({"allow": "**", "deny": "*.lock"}, ".x.lock", "`deny` forbids changes to .x.lock"),
        (
            True,
            ".github/x.yml",
            "only an `allow` that names .github permits changes to .github/x.yml",
        ),
        (
            {"allow": "**"},
            ".github/x.yml",
            "only an `allow` that names .github permits changes to .github/x.yml",
        ),
        ({"allow": ".github/**"}, ".github/x.yml", None),
    ],
)
def test_allow_and_deny(repo, worktree, path, refusal):
    step = edits(path, worktree=worktree, run="mkdir -p $(dirname {{ item }}); touch {{ item }}")
    error = repo.run([step]).only["results"][0]["error"]
    assert error == (refusal and {"code": "PATCH_REFUSED", "message": refusal})


def test_a_refused_round_is_told_why_and_can_undo_it(repo):
    script = "if [ {{ round.index }} = 0 ]; then touch x; else rm x; echo {{ round.feedback }}; fi"
    result = repo.run([{"worktree": {"deny": "x"}, "rounds": 2, "run": script}]).only
    assert (result["status"], "`deny` forbids changes to x" in result["response"]) == (
        "completed",
        True,
    )


def test_require_changes(repo):
    ran = repo.run([edits("touch a.txt", worktree={"require_changes": True})])
    assert ran.error == "NO_CHANGES: no file has changed"


@pytest.mark.parametrize(
    "script",
    [
        "echo $API_TOKEN > x",
        r"printf '\0%s' $API_TOKEN > x",
        "echo $API_TOKEN | base64 > x",
        "touch $API_TOKEN",
    ],
)
def test_a_patch_that_adds_a_secret_is_not_written(repo, script):
    ran = repo.run([edits(script)], env={"API_TOKEN": "very-private"})
    assert ran.error.startswith("PATCH_REFUSED: the changes add a secret")
    assert not list(ran.directory.glob("patches/*"))


def test_a_secret_in_utf_16_is_found_too(repo):
    repo.write("../wide", "very-private".encode("utf-16"))
    ran = repo.run([edits(f"cp {repo / '../wide'} .")], env={"API_TOKEN": "very-private"})
    assert ran.error.startswith("PATCH_REFUSED: the changes add a secret")


@pytest.mark.parametrize("script", ["mv a.txt d.txt", "echo more >> a.txt", "rm a.txt"])
def test_a_patch_that_only_shows_a_secret_is_applied_but_not_stored(repo, script):
    repo.write("a.txt", "very-private\n")
    ran = repo.run([edits(script), landing()], env={"API_TOKEN": "very-private"})
    assert (ran.code, "a.txt" in ran["land"]["changes"]["files"]) == (0, True)
    assert "edit[0]: its patch shows a secret" in ran.stderr
    assert not list(ran.directory.glob("patches/*.patch"))


def test_a_new_run_removes_the_old_patches(repo):
    repo.run([edits("touch x")])
    assert not list(repo.run([{"run": "true"}]).directory.glob("patches/*"))
