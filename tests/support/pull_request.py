"""A pull request in a real repository, and GitHub's API for it, as strict as that is known to be."""

import json
import re

from tests.support.server import completion, status

TOKEN = "ghs_a-token-for-reviews"
BOT = {"login": "github-actions[bot]", "type": "Bot"}
_PATH = "/repos/acme/shop/pulls/7/"
_LONGEST_BODY = 65_536


def numbered(count, word="line"):
    return "".join(f"{word} {number}\n" for number in range(1, count + 1))


def finding(line, message="a bug", severity="warning", **more):
    return {"line": line, "severity": severity, "message": message, **more}


def reviewing(findings_by_path):
    """A model that knows a file by the first line of its patch, and fails on a number."""

    def handler(seen):
        path = re.search(r"^(.*) \((added|modified|renamed.*)\)$", seen.prompt, re.MULTILINE)[1]
        given = findings_by_path.get(path, [])
        is_error = isinstance(given, int)
        return status(given) if is_error else completion(json.dumps({"findings": given}))

    return handler


class PullRequest:
    """A handler for `serve`. It ends at the project's HEAD; `push` adds to it."""

    def __init__(self, project, base="HEAD"):
        self.project = project
        self.base, self.head = project.git("rev-parse", base, "HEAD").split()
        self.reviews, self.comments = [], []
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
            "GITHUB_TOKEN": TOKEN,
        }

    @property
    def places(self):
        return [(one["path"], one["line"]) for one in self.comments]

    @property
    def text(self):
        return "\n".join(one["body"] for one in (*self.reviews, *self.comments))

    def __call__(self, seen):
        if seen.headers.get("authorization") != f"Bearer {TOKEN}":
            return status(401, {"message": "Bad credentials"})
        if seen.path == "/user":
            return status(403, {"message": "Resource not accessible by integration"})
        what = seen.path.removeprefix(_PATH)
        if seen.method == "POST" and what == "reviews":
            return self.faults.pop(0)(seen, self.create) if self.faults else self.create(seen)
        lists = {"files": self.files, "reviews": self.reviews.copy, "comments": self.comments.copy}
        size, page = min(int(seen.query["per_page"]), 100), int(seen.query["page"])
        return lists[what]()[(page - 1) * size : page * size]

    def files(self):
        """A binary file has no `patch`."""
        span, git = f"{self.base}...{self.head}", self.project.git
        fields, files = iter(git("diff", "-z", "--name-status", span).split("\0")[:-1]), []
        for change in fields:
            paths = [next(fields) for _ in range(1 + change.startswith("R"))]
            diff = git("--literal-pathspecs", "diff", span, "--", *paths)
            hunks = re.search(r"^@@ .*", diff, re.MULTILINE | re.DOTALL)
            files.append({"filename": paths[-1], **({"patch": hunks[0]} if hunks else {})})
        return files

    def create(self, seen):
        review, files = seen.json, self.files()
        assert (review["event"], review["commit_id"]) == ("COMMENT", self.head)
        if not all(_is_within_a_hunk(one, files) for one in review["comments"]):
            problem = "Line could not be resolved"
        elif any(len(one["body"]) > _LONGEST_BODY for one in (review, *review["comments"])):
            problem = "Body is too long"
        else:
            self.reviews.append({"user": BOT, "body": review["body"]})
            self.comments += [{"user": BOT, **one} for one in review["comments"]]
            return {"id": len(self.reviews)}
        return status(422, {"message": "Unprocessable Entity", "errors": [problem]})


def _is_within_a_hunk(comment, files):
    patch = next((one.get("patch", "") for one in files if one["filename"] == comment["path"]), "")
    first, last = comment.get("start_line", comment["line"]), comment["line"]
    return ("start_line" not in comment or first < last) and any(
        int(start) <= first and last < int(start) + int(count or 1)
        for start, count in re.findall(r"^@@ \S+ \+(\d+)(?:,(\d+))? @@", patch, re.MULTILINE)
    )
