"""A directory in which a test runs the installed command, as a user would."""

import json
import os
import subprocess
import sys
import textwrap
import time
from functools import cached_property
from pathlib import Path

from jsonschema import Draft202012Validator

from ci_parallel.store.json_schema import RESULTS_SCHEMA, TURN_LOG_SCHEMA
from tests.support import fork_server

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "ci_parallel"]
_KEPT = ("PATH", "LANG", "LD_LIBRARY_PATH", "COVERAGE_", "GIT_CEILING_DIRECTORIES")
_RESULTS, _TURN_LOG = Draft202012Validator(RESULTS_SCHEMA), Draft202012Validator(TURN_LOG_SCHEMA)
_MOST_VALIDATED = 60
# This only ends a hang. The longest run, with the real Gemini CLI, takes a minute on idle cores.
_MOST_SECONDS = 300
# With a fixed date, the same files give the same commit, which the stored runs rely on.
_DATE = "2026-01-01T00:00:00Z"


def clean_environment():
    """So that the tests behave the same within a workflow, or behind a proxy."""
    return {name: value for name, value in os.environ.items() if name.startswith(_KEPT)}


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return value


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


class Ran:
    def __init__(self, code, stdout, stderr, directory):
        self.code, self.directory = code, directory
        self.stdout, self.stderr = stdout.decode(errors="replace"), stderr.decode(errors="replace")
        assert "Traceback" not in self.stderr, self.stderr

    def __repr__(self):
        return f"<exit {self.code}>\n{self.stderr[-3000:]}"

    @cached_property
    def results(self):
        results = json.loads((self.directory / "results.json").read_bytes())
        if sum(results["counts"].values()) < _MOST_VALIDATED:
            _RESULTS.validate(results)
        return results

    @cached_property
    def events(self):
        events = [
            json.loads(line)
            for line in (self.directory / "turn-log.jsonl").read_bytes().splitlines()
        ]
        for event in events[:_MOST_VALIDATED]:
            _TURN_LOG.validate(event)
        return events

    def __getitem__(self, step_id):
        return self.results["steps"][step_id]

    @property
    def only(self):
        (step,) = self.results["steps"].values()
        return step

    @property
    def error(self):
        return "{code}: {message}".format(**self.results["failures"][0])


class Project:
    def __init__(self, path, *, forks=True):
        self.path, self.forks = path, forks
        self.env = {**clean_environment(), "HOME": str(path), "TMPDIR": str(path.parent / "tmp")}
        (path.parent / "tmp").mkdir(exist_ok=True)
        self.started = []

    def __truediv__(self, name):
        return self.path / name

    def write(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        path.write_bytes(
            content
            if isinstance(content, bytes)
            else textwrap.dedent(content).lstrip("\n").encode()
        )
        return path

    def start(self, *arguments, env=None, prefix=(), **options):
        options = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            **options,
        }
        process = subprocess.Popen(
            [*prefix, *COMMAND, *map(str, arguments)],
            cwd=self.path,
            env={**self.env, **(env or {})},
            **options,
        )
        self.started.append(process)
        return process

    def finish(self, process, stdin=None, directory="ci-parallel-results"):
        stdout, stderr = process.communicate(stdin, timeout=_MOST_SECONDS)
        return Ran(process.returncode, stdout or b"", stderr or b"", self.path / directory)

    def cli(self, *arguments, stdin=None, **options):
        directory = "ci-parallel-results"
        if "--output-dir" in arguments:
            directory = arguments[arguments.index("--output-dir") + 1]
        env = {name: str(value) for name, value in (self.env | (options.get("env") or {})).items()}
        is_plain = options.keys() <= {"env"} and not any(name.startswith("PYTHON") for name in env)
        if not (self.forks and is_plain):
            return self.finish(self.start(*arguments, **options), stdin, directory)
        words = list(map(str, arguments))
        ended = fork_server.run(words, self.path, env, stdin or b"", _MOST_SECONDS)
        return Ran(*ended, self.path / directory)

    def run(self, plan, *arguments, **options):
        self.write("plan.yml", plan)
        return self.cli("run", "plan.yml", *arguments, **options)

    def launch(self, plan, *arguments, **options):
        self.write("plan.yml", plan)
        return self.start("run", "plan.yml", *arguments, **options)

    def pids(self, name="pids", count=1):
        """The process ids that jobs have written to a file, once there are so many."""
        path = self.path / name
        wait_until(lambda: path.exists() and len(path.read_text().split()) >= count)
        return [int(pid) for pid in path.read_text().split()]

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.run(
            ["git", *identity, "-c", "maintenance.auto=false", *arguments],
            cwd=self.path,
            env={**self.env, "GIT_AUTHOR_DATE": _DATE, "GIT_COMMITTER_DATE": _DATE},
            check=True,
            capture_output=True,
        ).stdout.decode(errors="replace")

    def commit(self):
        self.git("init", "-q", "-b", "main")
        self.git("add", "--all", "--", ".", ":!ci-parallel-results")
        self.git("commit", "-q", "--allow-empty", "-m", "work")

    def commit_an_awkward_change(self):
        """On top of `origin/main`. Returns the last line of each text file's patch."""
        self.write("old-name.txt", "".join(f"line {number}\n" for number in range(20)))
        self.commit()
        self.git("update-ref", "refs/remotes/origin/main", "HEAD")
        self.git("mv", "old-name.txt", "new-name.txt")
        self.write("new-name.txt", (self / "new-name.txt").read_text() + "one more\n")
        self.write("logo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
        self.write("café.py", "accented = 1\n")
        self.write('say "hi" [1].py', "quoted = 1\n")
        self.write("latin.txt", "Latin-1: é\n".encode("latin-1"))
        (self / "module").mkdir()
        self.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},module")
        self.commit()
        return [
            "    1 +Latin-1: \ufffd",
            "    1 +accented = 1",
            "    1 +quoted = 1",
            "   21 +one more",
        ]

    def close(self):
        for process in self.started:
            if process.poll() is None:
                process.kill()
                process.communicate()
