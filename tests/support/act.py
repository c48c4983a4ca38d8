"""Runs a workflow under act, in a project that has a copy of both actions."""

import json
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.support.project import ROOT

NEEDS_ACT = [
    pytest.mark.act,
    pytest.mark.skipif(
        not (shutil.which("act") and "ACT_ARTIFACTS" in os.environ),
        reason="needs Docker, and act set up to keep its artifacts in ACT_ARTIFACTS",
    ),
]
WORKFLOWS = ROOT / "tests/real/workflows"
_FILES = [
    "action.yml",
    "Dockerfile",
    ".dockerignore",
    "pyproject.toml",
    "constraints.txt",
    "README.md",
]


class Act:
    """One attempt at a workflow run. The runs of one project share a cache, as on GitHub."""

    def __init__(self, project, workflow, *options, event="push", **env):
        for name in _FILES:
            shutil.copy(ROOT / name, project.path)
        for name in ("ci_parallel", "host"):
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, project / name, ignore=ignored, dirs_exist_ok=True)
        if event != "pull_request":
            project.commit()
        run_id = str(uuid.uuid4().int % 10**9)
        env["GITHUB_RUN_ID"] = run_id
        if wheels := os.environ.get("WHEEL_DIRECTORY"):
            env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels}
        self._project, self._attempt = project, 0
        self._uploads = Path(os.environ["ACT_ARTIFACTS"], run_id)
        self._command = [
            *("act", event, "-W", WORKFLOWS / workflow, *options),
            f"--cache-server-path={project.path.parent / 'act-cache'}",
            *(f"--env={name}={value}" for name, value in env.items()),
        ]
        self.run_again()

    def run_again(self, *options):
        """Makes the next attempt. Afterwards `artifacts` has the directories that it uploaded."""
        self._attempt += 1
        earlier = set(self._uploads.glob("*/*.zip"))
        command = [*self._command, *options, f"--env=GITHUB_RUN_ATTEMPT={self._attempt}"]
        scratch = self._project.path.parent
        with (scratch / "act.log").open("w+") as log:
            done = subprocess.run(
                command, cwd=self._project.path, stdout=log, stderr=log, timeout=400
            )
            log.seek(0)
            self.code, self.log = done.returncode, log.read()
        self.artifacts = []
        for archive in sorted(set(self._uploads.glob("*/*.zip")) - earlier):
            if archive.name.startswith("timings-for-"):
                continue
            self.artifacts.append(scratch / "unpacked" / self._uploads.name / archive.stem)
            shutil.unpack_archive(archive, self.artifacts[-1])

    @property
    def results(self):
        return [json.loads((path / "results.json").read_text()) for path in self.artifacts]
