"""Checkouts as workflows make them: sparse, of another user, without credentials, or forced."""

import base64
import os
import subprocess

import pytest
from aiohttp import web

from ci_parallel.system.git.status import CommittedText, inspect_checkout
from tests.features.review.test_diffs import change, diff_of, event, head_of, paths_of
from tests.support.project import Project
from tests.support.server import status

TOKEN = "job-token-4f9a1c7e22"
BASIC = "Basic " + base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files to another user")


class Origin:
    """A private repository that git's own HTTP backend serves."""

    def __init__(self, project, serve):
        self.project, self.moved_to, self.accepted = project, None, [BASIC]
        for number in range(5):
            change(project, {}, {"app/a": f"{number}\n", "lib/b": f"lib {number}\n"})
        project.git("config", "uploadpack.allowAnySHA1InWant", "true")
        project.git("config", "uploadpack.allowFilter", "true")
        self.server = serve(self.answer)
        self.env = {
            "GITHUB_SERVER_URL": self.server.url,
            "GITHUB_REPOSITORY": "acme/shop",
            "GITHUB_TOKEN": TOKEN,
        }

    def answer(self, seen):
        if self.moved_to:
            return status(302, location=self.moved_to + seen.target)
        sent = seen.request.headers.getall("authorization", [])
        if len(sent) != 1 or sent[0] not in self.accepted:
            return status(401, www_authenticate='Basic realm="git"')
        env = self.project.env | {
            "GIT_PROJECT_ROOT": str(self.project / ".git"),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": seen.request.headers.get("git-protocol", ""),
            "PATH_INFO": "/" + seen.path.split("/", 3)[3],
            "QUERY_STRING": seen.target.partition("?")[2],
            "REQUEST_METHOD": seen.method,
            "CONTENT_TYPE": seen.request.headers.get("content-type", ""),
        }
        done = subprocess.run(
            ["git", "http-backend"], env=env, input=seen.body, capture_output=True
        )
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        return web.Response(body=body, headers=headers)

    def checkout(self, branch="main", *, sparse=False, name="acme/shop"):
        """Like actions/checkout with `persist-credentials: false`."""
        clone = Project(self.project.path.parent / "clone")
        options = ["--filter=blob:none", "--sparse"] * sparse
        header = ("-c", f"http.extraheader=Authorization: {BASIC}")
        url = f"{self.server.url}/{name}"
        self.project.git(
            *header, "clone", "-q", "--depth=1", "-b", branch, *options, url, clone.path
        )
        if sparse:
            clone.git(*header, "sparse-checkout", "set", "app")
        self.server.seen.clear()
        return clone

    def push(self, clone, before, branch="main", **payload):
        payload |= {"before": before, "after": head_of(clone), "ref": f"refs/heads/{branch}"}
        return self.env | event(clone, "push", **payload, repository={"default_branch": "main"})

    def last_push(self, clone):
        return self.push(clone, head_of(self.project, "HEAD~1"))


@pytest.fixture
def origin(project, serve):
    return Origin(project, serve)


def has_commit(clone, commit):
    return commit in clone.git("cat-file", "--batch-all-objects", "--batch-check")


def was_sent_credentials(server):
    return any("authorization" in seen.request.headers for seen in server.seen)


@pytest.mark.parametrize("branch", ["main", "production"])
def test_a_rollback_gives_the_files_that_it_takes_back(project, origin, branch):
    change(project, {}, {"app/a": "broken\n"})
    before = head_of(project)
    project.git("checkout", "-q", "-B", branch, "HEAD~1")
    clone = origin.checkout(branch)
    ran = diff_of(clone, True, env=origin.push(clone, before, branch, forced=True))
    assert paths_of(ran) == ["app/a"]
    assert "-broken\n    1 +4" in ran["each"]["results"][0]["item"]["patch"]


def test_an_amended_default_branch_is_compared_with_what_it_was(project, origin):
    change(project, {}, {"app/a": "dropped\n", "kept": "1\n"})
    before = head_of(project)
    project.git("reset", "-q", "--hard", "HEAD~1")
    change(project, {}, {"kept": "1\n", "new": "1\n"})
    clone = origin.checkout()
    ran = diff_of(clone, True, env=origin.push(clone, before, forced=True))
    assert paths_of(ran) == ["app/a", "new"]


def test_a_rebased_branch_has_none_of_the_default_branchs_files(project, origin):
    project.git("checkout", "-q", "-b", "work", "HEAD~2")
    change(project, {"first": "1\n"}, {"second": "2\n"})
    before = head_of(project)
    project.git("rebase", "-q", "main")
    clone = origin.checkout("work")
    ran = diff_of(clone, True, env=origin.push(clone, before, "work", forced=True))
    assert paths_of(ran) == ["first", "second"]


def test_a_replaced_commit_that_is_gone_is_an_error(origin):
    clone = origin.checkout()
    ran = diff_of(clone, True, env=origin.push(clone, "1" * 40, forced=True))
    assert (ran.code, "the push was forced" in ran.error) == (1, True)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", ["acme/shop", "acme/shop.git"])
def test_the_token_fetches_and_is_stored_nowhere(origin, sparse, name):
    clone = origin.checkout(sparse=sparse, name=name)
    clone.write(".gitconfig", "[credential]\nhelper = store\n")
    ran = diff_of(clone, True, env=origin.last_push(clone))
    assert paths_of(ran) == ["app/a", "lib/b"]
    stored = b"".join(path.read_bytes() for path in clone.path.rglob("*") if path.is_file())
    stored += (ran.stdout + ran.stderr).encode()
    assert (TOKEN.encode() in stored, BASIC[6:].encode() in stored) == (False, False)


def test_without_the_token_the_error_asks_for_it(origin):
    clone = origin.checkout()
    ran = diff_of(clone, True, env=origin.last_push(clone) | {"GITHUB_TOKEN": ""})
    assert (ran.code, "Add `GITHUB_TOKEN" in ran.error) == (1, True)


def test_the_checkouts_own_credentials_come_first(origin):
    clone = origin.checkout()
    origin.accepted = ["basic own"]
    clone.git("config", f"http.{origin.server.url}/.extraheader", "AUTHORIZATION: basic own")
    assert paths_of(diff_of(clone, True, env=origin.last_push(clone))) == ["app/a", "lib/b"]


def test_another_repository_gets_no_token(origin):
    clone = origin.checkout(name="acme/shop-fork")
    ran = diff_of(clone, True, env=origin.last_push(clone))
    assert (ran.code, bool(origin.server.seen), was_sent_credentials(origin.server)) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize("how", ["origin", "redirect"])
def test_another_server_gets_no_token(origin, serve, how):
    clone = origin.checkout()
    other = serve(lambda seen: status(401, www_authenticate='Basic realm="git"'))
    if how == "origin":
        clone.git("remote", "set-url", "origin", f"{other.url}/acme/shop")
    else:
        origin.moved_to = other.url
    steps = [
        {"run": f'echo GITHUB_SERVER_URL={other.url} >> "$GITHUB_ENV"'},
        {"for_each": {"diff": True}, "assert": "true"},
    ]
    ran = clone.run(steps, env=origin.last_push(clone))
    assert (ran.code, bool(other.seen), was_sent_credentials(other)) == (1, True, False)


def test_a_sparse_checkout_fetches_no_more_history_than_it_needs(project, origin):
    oldest = head_of(project)
    for _ in range(60):
        project.git("commit", "-q", "--allow-empty", "-m", "more")
    change(project, {}, {"lib/b": "changed\n"})
    clone = origin.checkout(sparse=True)
    assert paths_of(diff_of(clone, True, env=origin.last_push(clone))) == ["lib/b"]
    assert not has_commit(clone, oldest)


@pytest.mark.parametrize("has_commits", [False, True])
def test_a_dry_run_fetches_nothing(origin, has_commits):
    clone = origin.checkout(sparse=True)
    if has_commits:
        clone.git("-c", f"http.extraheader=Authorization: {BASIC}", "fetch", "-q", "--deepen=1")
        origin.server.seen.clear()
    plan = [{"for_each": {"diff": True}, "run": "true"}]
    ran = clone.run(plan, "--dry-run", env=origin.last_push(clone))
    assert (ran.code, origin.server.seen) == (0, [])


@pytest.mark.parametrize("sparse", [False, True])
def test_the_trusted_profile_is_fetched_without_its_history(project, origin, sparse):
    oldest = head_of(project)
    project.git("branch", "fork", "HEAD~3")
    change(project, {}, {".github/ci-parallel.yml": "defaults: {max_parallel: 3}\n"})
    clone = origin.checkout("fork", sparse=sparse)
    env = origin.env | event(clone, "pull_request_target") | {"GITHUB_SHA": head_of(project)}
    ran = clone.run([{"run": "true"}], env=env)
    assert "at the workflow's commit" in ran.stdout + ran.stderr
    assert not has_commit(clone, oldest)


def test_a_sparse_checkout_learns_the_workflows_secrets(project, origin):
    workflow = "jobs: {ci: {steps: [{run: x, env: {PLACE: '${{ secrets.PLACE }}'}}]}}"
    change(project, {}, {".github/workflows/ci.yml": workflow})
    clone = origin.checkout(sparse=True)
    env = origin.last_push(clone) | {
        "GITHUB_SHA": head_of(clone),
        "GITHUB_JOB": "ci",
        "GITHUB_WORKFLOW_REF": "acme/shop/.github/workflows/ci.yml@refs/heads/main",
        "PLACE": "under the mat",
    }
    assert clone.run([{"run": 'echo "$PLACE"'}], env=env).only["response"] == "***"


def test_committed_text_is_found_among_the_files_of_a_sparse_checkout(project, origin):
    change(project, {}, {"a/left-out": "never fetched\n", "app/sample": "a sample key\n"})
    clone = origin.checkout(sparse=True)
    search = CommittedText(clone / "app", clone.env | origin.env)
    assert search.among({"a sample key", "a real key"}) == {"a sample key"}
    assert origin.server.seen == []


def give_away(*paths):
    for path in paths:
        os.lchown(path, NOBODY, NOBODY)


@as_root
@pytest.mark.parametrize("everything", [True, False], ids=["all files", "only the directory"])
def test_a_checkout_of_another_user_has_its_commit_and_its_reuse(project, everything):
    change(project, {}, {"app/a": "a sample key\n"})
    commit = head_of(project)
    give_away(project.path, *(project.path.rglob("*") if everything else ()))
    assert inspect_checkout(project / "app", project.env).commit == commit
    assert CommittedText(project / "app", project.env).among({"a sample key"})
    assert paths_of(diff_of(project)) == ["app/a"]

    plan = [{"run": "echo ran >> ../runs", "reuse": True}]
    assert (project.run(plan).code, project.run(plan, "--resume", "ci-parallel-results").code) == (
        0,
        0,
    )
    project.write("app/a", "changed\n")
    project.run(plan, "--resume", "ci-parallel-results")
    assert (project / "../runs").read_text() == "ran\nran\n"


@as_root
def test_a_strangers_repository_above_our_directory_is_trusted_only_as_the_workspace(project):
    change(project, {}, {"mine/a": "1\n"})
    give_away(project / ".git")
    assert "ownership" in inspect_checkout(project / "mine", project.env).problem
    env = project.env | {"GITHUB_WORKSPACE": str(project.path)}
    assert inspect_checkout(project / "mine", env).problem is None
