"""Follows the tutorial, and compares what each command prints with what the page shows."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.project import ROOT

BLOCK = re.compile(r"(?:as `([\w.-]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


def comparable(text):
    """Jobs that run at once end in any order, and after any time."""
    lines = re.sub(r"\bin [\d.]+m?s\b", "in a moment", text).splitlines()
    return sorted(line.strip() for line in lines)


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
def test_every_command_prints_what_the_page_shows(project):
    env = project.env | {"PATH": f"{Path(sys.executable).parent}:{project.env['PATH']}"}
    commands = 0
    for name, language, text in BLOCK.findall((ROOT / "docs/tutorial.md").read_text("utf-8")):
        if name:
            project.write(name, text)
        for session in re.split(r"(?m)^\$ ", text)[1:] if language == "console" else ():
            command, _, shown = session.partition("\n")
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            done = subprocess.run(["bash", "-c", command], cwd=project.path, env=env, **options)
            printed = done.stdout.replace(str(project.path), "/home/you/demo")
            assert comparable(printed) == comparable(shown), command
            commands += 1
    assert commands == 11
