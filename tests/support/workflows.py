"""Uses of the action in the jobs of a workflow, each on a fresh machine, against the mock services."""

import shutil
from itertools import count

from tests.support.github import Step
from tests.support.project import Project


class Workflow:
    """Every job gets a new copy of the project's files, at the same path."""

    def __init__(self, project, services):
        self.project, self.services = project, services
        self.run, self.attempt = 1, 1
        self.env = {}
        self._jobs = count(1)
        self._checkout = project.path.parent / "checkout"
        self._checkout.mkdir()
        self.repository = Project(self._checkout)
        self.repository.commit()
        # Jobs note here what they did, outside the checkout.
        self.notes = project.path.parent / "notes"
        self.notes.mkdir()

    def commit(self, files):
        for name, content in files.items():
            self.repository.write(name, content)
        self.repository.commit()

    def next_run(self):
        self.run, self.attempt = self.run + 1, 1

    def next_attempt(self):
        self.attempt += 1

    def job(self, plan, *, name="build", env=None, fresh=True, host=True, **inputs):
        if fresh:
            shutil.rmtree(self.project.path)
            shutil.copytree(self._checkout, self.project.path)
        self.services.attempt = self.attempt
        variables = {
            **self.services.environ(run=f"run-{self.run}", job=f"job-{next(self._jobs)}"),
            "GITHUB_WORKFLOW_REF": "octo/app/.github/workflows/ci.yml@refs/heads/main",
            "GITHUB_RUN_ID": self.run,
            "GITHUB_RUN_ATTEMPT": self.attempt,
            "GITHUB_JOB": name,
            "GITHUB_ACTION": "__ci-parallel",
            "NOTES": self.notes,
            **self.env,
            **(env or {}),
        }
        inputs = {"plan": plan, "matrix": "null", **inputs}
        step = Step(self.project, inputs, *["--host"] * host, env=variables)
        step.said = [line[10:] for line in step.log.splitlines() if line.startswith("state  ")]
        return step

    def shards(self, plan, total=2, numbers=None, matrix=None, **options):
        return [
            self.job(
                plan,
                **{"name": "shard", **options},
                shard=f"{number}/{total}",
                matrix={"n": number, **(matrix or {})},
            )
            for number in numbers or range(1, total + 1)
        ]

    def merge(self, plan, **options):
        return self.job(plan, name="merge", merge="true", **options)

    def ran(self):
        """The words that jobs have appended to `$NOTES/ran` since the last call, sorted."""
        path = self.notes / "ran"
        words = path.read_text().split() if path.exists() else []
        path.unlink(missing_ok=True)
        return sorted(words)

    def saved(self, kind):
        """The cache's entries of one kind, oldest first."""
        entries = self.services.cache.items()
        return [entry for key, entry in entries if key.startswith(f"ci-parallel-{kind}-")]
