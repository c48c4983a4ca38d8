"""Whatever the user's git converts, a worktree and `apply` do what the job would do in place."""

import shutil
import subprocess

import pytest

from tests.support.project import Project
from tests.support.repository import codes_of, edits, files_in, landing

HERE = ["--resume", "ci-parallel-results"]
LINES = b"first\nout: hidden\n3\n4\n5\n6\nlast\n"
ROT13 = "tr a-zA-Z n-za-mN-ZA-M"


def needs(program):
    reason = f"needs {program}"
    return [pytest.mark.git_tools, pytest.mark.skipif(not shutil.which(program), reason=reason)]


def configured(attributes="", content=LINES, **settings):
    def set_up(repo):
        for name, value in settings.items():
            repo.git("config", name.replace("_", "."), value)
        repo.write(".gitattributes", f"*.dat {attributes}\n")
        return content

    return set_up


def with_lfs(repo):
    repo.git("lfs", "install", "--local")
    repo.git("lfs", "track", "*.dat")
    return LINES


def with_git_crypt(repo):
    repo.git("crypt", "init")
    repo.write(".gitattributes", "*.dat filter=git-crypt diff=git-crypt\n")
    return LINES


def with_script(repo):
    repo.write("tools/clean", "#!/bin/sh\nsed /^out/d").chmod(0o755)
    return configured(
        "filter=own",
        filter_own_clean="./tools/clean",
        filter_own_required="true",
        filter_own_smudge="cat",
    )(repo)


def with_crlf_committed(repo):
    repo.write("x.dat", CRLF)
    repo.commit()
    return configured("text=auto", CRLF)(repo)


CRLF = LINES.replace(b"\n", b"\r\n")
SET_UPS = [
    pytest.param(with_lfs, id="LFS", marks=needs("git-lfs")),
    pytest.param(with_git_crypt, id="git-crypt", marks=needs("git-crypt")),
    pytest.param(configured("filter=strip", filter_strip_clean="sed /^out/d"), id="a clean filter"),
    pytest.param(
        configured("filter=rot", filter_rot_clean=ROT13, filter_rot_smudge=ROT13), id="a cipher"
    ),
    pytest.param(with_script, id="a filter in the repository"),
    pytest.param(configured("merge=union"), id="merge=union"),
    pytest.param(configured("", CRLF, core_autocrlf="true"), id="autocrlf"),
    pytest.param(
        configured("", b"mixed\r\n" + LINES, core_autocrlf="input"), id="mixed line endings"
    ),
    pytest.param(configured("text eol=crlf"), id="eol=crlf, with LF on disk"),
    pytest.param(with_crlf_committed, id="text=auto, with CRLF committed"),
    pytest.param(configured("ident", b"$Id: old $\n" + LINES), id="ident"),
    pytest.param(
        configured("working-tree-encoding=latin1", b"caf\xe9\n" + LINES), id="an encoding"
    ),
]
SCRIPTS = (
    r"printf 'added\nout: new\r\n' >> x.dat; cp x.dat copy.dat",
    "{ echo top; cat x.dat; } > new; mv new x.dat; rm -f gone.dat",
)


def prepare(repo, set_up):
    repo.git("config", "user.name", "The user")
    repo.git("config", "user.email", "user@example.com")
    content = set_up(repo)
    for name in ("x.dat", "gone.dat", "untouched.dat"):
        repo.write(name, content)
    repo.commit()


def twin_of(repo):
    shutil.copytree(repo.path, repo.path.parent / "twin", symlinks=True)
    return Project(repo.path.parent / "twin")


@pytest.mark.parametrize("set_up", SET_UPS)
def test_the_bytes_and_the_commits_are_those_of_the_jobs_run_in_place(repo, set_up):
    prepare(repo, set_up)
    twin = twin_of(repo)
    for script in SCRIPTS:
        subprocess.run(["bash", "-ec", script], cwd=twin.path, check=True)
        twin.git("add", "--all")
        twin.git("commit", "-qm", "Edit  \n\n\nBody")

    is_clean = 'test -z "$(git status -s)"'
    loop = edits(*SCRIPTS, run=f"{is_clean}; eval {{{{ item }}}}")
    ran = repo.run([loop, landing(commit="Edit  \n\n\nBody")])
    assert (ran.code, files_in(repo.path)) == (0, files_in(twin.path)), ran
    log = ("log", "--format=%T %B")
    assert (repo.git(*log), repo.git("status", "-s", "-uno")) == (twin.git(*log), "")
    repo.git("fsck", "--strict")
    repo.git("gc", "-q")


@pytest.mark.parametrize("set_up", SET_UPS[:3])
def test_an_undone_change_leaves_every_byte(repo, set_up):
    prepare(repo, set_up)
    before = files_in(repo.path)
    ran = repo.run([edits(*SCRIPTS), landing(check=f"test $PWD != {repo.path}")])
    assert (ran.code, files_in(repo.path)) == (1, before)


@pytest.mark.parametrize("skips_download", ["0", "1"])
@pytest.mark.parametrize("_", [pytest.param(None, marks=needs("git-lfs"), id="LFS")])
def test_a_clone_with_or_without_the_lfs_files(repo, skips_download, _):
    prepare(repo, with_lfs)
    clone = Project(repo.path.parent / "clone")
    repo.env["GIT_LFS_SKIP_SMUDGE"] = skips_download
    repo.git("lfs", "install")
    repo.git("clone", "-q", repo.path.as_uri(), str(clone.path))
    clone.env = {**repo.env, "GIT_LFS_SKIP_SMUDGE": "1"}
    expected = (clone / "untouched.dat").read_bytes()
    plan = [edits("echo new > x.dat; cp untouched.dat seen"), landing(commit="Edit")]
    ran = clone.run(plan)
    assert (ran.code, (clone / "x.dat").read_text(), (clone / "seen").read_bytes()) == (
        0,
        "new\n",
        expected,
    )
    assert clone.git("show", "HEAD:x.dat").startswith("version https://git-lfs")
    assert ran["edit"]["results"][0]["changes"]["patch_file"]
    del clone.env["GIT_LFS_SKIP_SMUDGE"]
    assert clone.git("cat-file", "--filters", "HEAD:x.dat") == "new\n"


@pytest.mark.parametrize("set_up", SET_UPS[1:4])
def test_a_patch_that_shows_what_a_filter_hides_is_applied_but_not_stored(repo, set_up):
    prepare(repo, set_up)
    plan = [edits(SCRIPTS[1], "echo 1 > a.txt"), landing()]
    for _ in range(2):
        ran = repo.run(plan, *HERE)
        assert (ran.code, (repo / "x.dat").read_bytes()) == (0, b"top\n" + LINES)
        assert [path.name for path in ran.directory.glob("patches/*.patch")] == ["edit.1.patch"]
        assert not [
            path
            for path in ran.directory.rglob("*")
            if path.is_file() and b"out: hidden" in path.read_bytes()
        ]


def test_a_patch_far_from_what_a_filter_hides_is_stored(repo):
    prepare(repo, configured("filter=strip", LINES + b"\n" * 4, filter_strip_clean="sed /^out/d"))
    assert repo.run([edits("echo more >> x.dat")]).only["results"][0]["changes"]["patch_file"]


@pytest.mark.parametrize(
    ("attributes", "scripts", "codes", "text"),
    [
        ("merge=union", ["echo a >> x.dat", "echo b >> x.dat"], ["completed"] * 2, "last\na\nb\n"),
        ("-merge", ["echo a >> x.dat", SCRIPTS[1]], ["completed", "CONFLICT"], "last\na\n"),
        ("merge=theirs", ["echo a >> x.dat", "echo b >> x.dat"], ["completed"] * 2, "last\nb\n"),
    ],
)
def test_patches_merge_as_the_attributes_say(repo, attributes, scripts, codes, text):
    prepare(repo, configured(attributes, merge_theirs_driver="cp %B %A"))
    ran = repo.run([edits(*scripts), landing("all")])
    assert (codes_of(ran["land"]), (repo / "x.dat").read_text().endswith(text)) == (codes, True)


@pytest.mark.parametrize("flag", ["--skip-worktree", "--assume-unchanged"])
def test_a_change_that_git_was_told_to_overlook_is_seen_but_not_committed(repo, flag):
    repo.git("update-index", flag, "a.txt")
    repo.write("a.txt", "local\n")
    ran = repo.run([edits("cp a.txt b.txt; echo more >> a.txt"), landing(commit="Edit")])
    assert (ran.code, (repo / "a.txt").read_text()) == (0, "local\nmore\n")
    assert repo.git("show", "HEAD:a.txt", "HEAD:b.txt") == "a\nlocal\n"
    assert not repo.git("ls-files", "-v", "a.txt").startswith("H")


def test_no_other_setting_hides_a_change_or_alters_a_patch(repo):
    settings = "[core]\nignoreStat = true\nautocrlf = true\nsparseCheckout = true\n[merge]\nrenormalize = true"
    repo.write("../gitconfig", settings)
    env = {
        "GIT_CONFIG_GLOBAL": repo / "../gitconfig",
        **{
            "GIT_CONFIG_COUNT": 1,
            "GIT_CONFIG_KEY_0": "diff.orderFile",
            "GIT_CONFIG_VALUE_0": "/missing",
        },
    }
    ran = repo.run([edits("echo 1 >> a.txt"), landing()], env=env)
    assert (ran.code, (repo / "a.txt").read_bytes()) == (0, b"a\n1\n")


def test_a_file_that_git_has_come_to_ignore_is_not_in_a_later_worktree(repo):
    repo.write("draft", "")
    look = {"worktree": True, "run": "ls draft || true"}
    ran = repo.run([{"id": "a", **look}, {"run": "echo draft > .gitignore"}, {"id": "b", **look}])
    assert (ran["a"]["response"], ran["b"]["response"]) == ("draft", "")


def test_git_blame_in_a_worktree_of_a_partial_clone(repo):
    repo.write("a.txt", "a\nnew\n")
    repo.commit()
    repo.git("config", "uploadpack.allowFilter", "true")
    repo.git("clone", "-q", "--filter=blob:none", repo.path.as_uri(), "../clone")
    clone = Project(repo.path.parent / "clone")
    script = (
        "git blame -s a.txt | cut -c1-7 | uniq | grep -c .; ! git push workspace HEAD:refs/heads/x"
    )
    ran = clone.run([{"worktree": True, "run": script}])
    assert (ran.code, ran.only["response"].strip()) == (0, "2"), ran


@pytest.mark.parametrize("_", [pytest.param(None, marks=needs("ssh-keygen"), id="ssh")])
def test_commits_are_signed_if_git_signs_them(repo, _):
    key = repo.path.parent / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    settings = {"commit.gpgsign": "yes", "gpg.format": "ssh", "user.signingkey": str(key)}
    for name, value in settings.items():
        repo.git("config", name, value)
    assert repo.run([edits("echo 1 > a.txt"), landing(commit="Edit")]).code == 0
    assert "BEGIN SSH SIGNATURE" in repo.git("cat-file", "commit", "HEAD")

    key.unlink()
    ran = repo.run([edits("echo 2 > a.txt"), landing(commit="Edit")])
    assert (ran["land"]["error"]["code"], (repo / "a.txt").read_text()) == ("GIT_ERROR", "1\n")


@pytest.mark.parametrize("set_up", [*SET_UPS[:2], SET_UPS[3], SET_UPS[6]])
def test_a_jobs_own_git_has_the_history_and_the_filters_of_the_workspace(repo, set_up):
    prepare(repo, set_up)
    original = (repo / "x.dat").read_bytes()
    repo.write("x.dat", original * 2)
    repo.write(
        "../plan.yml",
        [
            {
                "id": "edit",
                "worktree": True,
                "run": "git rev-parse HEAD; git checkout -q HEAD~1 -- x.dat",
            },
            landing(check=f'test $PWD = {repo.path} || test -z "$(git status -s)"'),
        ],
    )
    repo.commit()
    ran = repo.cli("run", "../plan.yml")
    assert (ran.code, (repo / "x.dat").read_bytes()) == (0, original), ran
    assert ran["edit"]["response"] == repo.git("rev-parse", "HEAD").strip()


def test_a_file_that_the_patch_itself_marks_for_a_filter_is_hidden_too(repo):
    prepare(repo, configured("filter=rot", filter_rot_clean=ROT13, filter_rot_smudge=ROT13))
    script = "mkdir d; echo '* filter=rot' > d/.gitattributes; echo plain-$((6 * 7)) > d/key"
    ran = repo.run([edits(script), landing()])
    assert (ran.code, list(ran.directory.glob("patches/*.patch"))) == (0, [])
    assert "plain-42" not in repo.git("cat-file", "--batch-all-objects", "--batch")


def test_the_modes_on_disk_count_where_git_disregards_them(repo):
    repo.git("config", "core.fileMode", "false")
    repo.write("a.txt", "true\n").chmod(0o755)
    ran = repo.run(
        [
            edits("./a.txt; echo 1 >> a.txt", "echo 0 | cat - a.txt > x; cat x > a.txt; rm x"),
            landing(commit="Edit"),
        ]
    )
    assert (ran.code, files_in(repo.path)["a.txt"]) == (0, (b"0\ntrue\n1\n", True))
    assert "100755" not in repo.git("log", "--raw")


@pytest.mark.parametrize(
    "script", ["git revert --no-edit HEAD", "git reset -q --hard HEAD~1", "git checkout -q main"]
)
def test_a_job_that_moves_head_cannot_take_uncommitted_work_with_it(repo, script):
    repo.git("config", "user.name", "The user")
    repo.git("config", "user.email", "user@example.com")
    repo.write("notes", "mine")
    repo.write("b.txt", "mine")
    ran = repo.run([edits(script), landing()])
    assert ran.error.startswith(
        "PATCH_REFUSED: the job moved HEAD, which took away the uncommitted"
    )
    assert [(repo / name).read_text() for name in ("notes", "b.txt")] == ["mine"] * 2


@pytest.mark.parametrize("move", ["mv", "git mv"])
def test_a_file_that_is_moved_to_an_ignored_path_is_not_simply_deleted(repo, move):
    repo.write(".gitignore", "*.log\n")
    ran = repo.run([edits(f"{move} a.txt a.log"), landing()])
    assert ran.error.startswith("PATCH_REFUSED: a.txt was moved to a.log, which git ignores")
    assert repo.run([{"run": f"{move} a.txt a.log"}]).code == 0


def test_the_commit_has_what_the_check_corrected(repo):
    fix = "sed s/BAD/good/ a.txt > ../fixed; cat ../fixed > a.txt"
    assert repo.run([edits("echo BAD > a.txt"), landing(check=fix, commit="Edit")]).code == 0
    assert (repo.git("show", "HEAD:a.txt"), repo.git("status", "-s", "-uno")) == ("good\n", "")


def test_resume_commits_what_is_applied_and_has_no_commit(repo):
    loop = edits("echo 1 >> a.txt", "echo 2 >> b.txt")
    repo.run([loop, landing()])
    for _ in range(2):
        assert repo.run([loop, landing(commit="Edit")], *HERE).results["reused_count"] == 2
        assert repo.git("log", "--format=%s", "--name-only").split()[:5] == [
            "Edit",
            "b.txt",
            "Edit",
            "a.txt",
            "work",
        ]
