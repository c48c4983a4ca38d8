"""A pull request in a real repository, and GitHub's API for it, as strict as that is known to be."""

import json
import re

from tests.support.server import completion, status

TOKEN = "ghs_a-token-for-reviews"
BOT = {"login": "github-actions[bot]", "type": "Bot"}
_PATH = "/repos/acme/shop/pulls/7/"
_REMARKS = "/repos/acme/shop/issues/7/comments"
_REMARK = "/repos/acme/shop/issues/comments/"
_LONGEST_BODY = 65_536


def numbered(count, word="line"):
    return "".join(f"{word} {number}\n" for number in range(1, count + 1))


def finding(line, message="a bug", severity="warning", **more):
    return {"line": line, "severity": severity, "message": message, **more}


def reviewing(findings_by_path):
    """A model that knows a file by the first line of its patch, and fails on a number."""

    def handler(seen):
        path = re.search(
            r"^(.*) \((added|deleted|modified|renamed.*)\)$", seen.prompt, re.MULTILINE
        )[1]
        given = findings_by_path.get(path, [])
        is_error = isinstance(given, int)
        return status(given) if is_error else completion(json.dumps({"findings": given}))

    return handler


class PullRequest:
    """A handler for `serve`. It ends at the project's HEAD; `push` adds to it."""

    def __init__(self, project, base="HEAD"):
        self.project = project
        self.base, self.head = project.git("rev-parse", base, "HEAD").split()
        # The remarks are the comments of the conversation, which are on no line.
        self.reviews, self.comments, self.remarks = [], [], []
        # The app whose token it is.
        self.user = BOT
        self.has_pending_review = self.is_diff_too_large = False
        # Each answers one POST in our place. It is given the request and our own handler.
        self.faults = []

    def push(self):
        self.project.commit()
        self.head = self.project.git("rev-parse", "HEAD").strip()

    @property
    def event(self):
        ends = {
            "base": {"sha": self.base, "ref": "main"},
            "head": {"sha": self.head, "ref": "work"},
        }
        return {"pull_request": {"number": 7, **ends}}

    def environment(self, url):
        path = self.project.path.parent / "event.json"
        path.write_text(json.dumps(self.event))
        return {
            "GITHUB_EVENT_NAME": "pull_request",
            "GITHUB_EVENT_PATH": str(path),
            "GITHUB_REPOSITORY": "acme/shop",
            "GITHUB_API_URL": url,
            "GITHUB_GRAPHQL_URL": f"{url}/graphql",
            "GITHUB_TOKEN": TOKEN,
        }

    @property
    def places(self):
        return [(one["path"], one["line"]) for one in self.comments]

    @property
    def text(self):
        return "\n".join(one["body"] for one in (*self.remarks, *self.reviews, *self.comments))

    def __call__(self, seen):
        if seen.headers.get("authorization") != f"Bearer {TOKEN}":
            return status(401, {"message": "Bad credentials"})
        if seen.path == "/user":
            return status(403, {"message": "Resource not accessible by integration"})
        if seen.path == "/graphql":
            assert seen.json == {"query": "{ viewer { login } }"}
            return {"data": {"viewer": {"login": self.user["login"]}}}
        if seen.method != "GET" and seen.path.startswith((_REMARKS, _REMARK)):
            return self._write_remark(seen)
        what = seen.path.removeprefix(_PATH)
        if what == "files" and self.is_diff_too_large:
            return _rejection("Sorry, this diff is taking too long to generate.")
        if seen.method == "POST" and what == "reviews":
            return self.faults.pop(0)(seen, self.create) if self.faults else self.create(seen)
        lists = {"files": self.files, "reviews": self.reviews.copy, "comments": self.comments.copy}
        lists[_REMARKS] = self.remarks.copy
        size, page = min(int(seen.query["per_page"]), 100), int(seen.query["page"])
        return lists[what]()[(page - 1) * size : page * size]

    def _write_remark(self, seen):
        assert seen.json.keys() == {"body"}
        if len(seen.json["body"]) > _LONGEST_BODY:
            return _rejection("Body is too long")
        if (seen.method, seen.path) == ("POST", _REMARKS):
            self.remarks.append({"id": 100 + len(self.remarks), "user": self.user, **seen.json})
            return status(201, self.remarks[-1])
        (remark,) = [one for one in self.remarks if seen.path == f"{_REMARK}{one['id']}"]
        assert (seen.method, remark["user"]) == ("PATCH", self.user)
        remark.update(seen.json)
        return remark

    def files(self, head=None):
        """A binary file has no `patch`."""
        span, git = f"{self.base}...{head or self.head}", self.project.git
        fields, files = iter(git("diff", "-z", "--name-status", span).split("\0")[:-1]), []
        for change in fields:
            paths = [next(fields) for _ in range(1 + change.startswith("R"))]
            diff = git("--literal-pathspecs", "diff", span, "--", *paths)
            hunks = re.search(r"^@@ .*", diff, re.MULTILINE | re.DOTALL)
            files.append({"filename": paths[-1], **({"patch": hunks[0]} if hunks else {})})
        return files

    def create(self, seen):
        review = seen.json
        files = self.files(review["commit_id"])
        assert review["event"] == "COMMENT"
        if review["commit_id"] not in self.project.git("rev-list", self.head).split():
            problem = "The commitOID is not part of the pull request"
        elif self.has_pending_review:
            problem = "User can only have one pending review per pull request"
        elif not all(_is_within_a_hunk(one, files) for one in review["comments"]):
            problem = "Line could not be resolved"
        elif any(len(one["body"]) > _LONGEST_BODY for one in (review, *review["comments"])):
            problem = "Body is too long"
        else:
            self.reviews.append({"user": self.user, "body": review["body"]})
            self.comments += [{"user": self.user, **one} for one in review["comments"]]
            return {"id": len(self.reviews)}
        return _rejection(problem)


def _rejection(problem):
    return status(422, {"message": "Unprocessable Entity", "errors": [problem]})


def _is_within_a_hunk(comment, files):
    patch = next((one.get("patch", "") for one in files if one["filename"] == comment["path"]), "")
    first, last = comment.get("start_line", comment["line"]), comment["line"]
    return ("start_line" not in comment or first < last) and any(
        int(start) <= first and last < int(start) + int(count or 1)
        for start, count in re.findall(r"^@@ \S+ \+(\d+)(?:,(\d+))? @@", patch, re.MULTILINE)
    )
