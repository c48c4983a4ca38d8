"""GitHub's runner, as strict as it is known to be."""

import json
import re

from ci_parallel.system.process.command_files import parse_pairs


def commands_in(log):
    """What the runner would obey: `::` after any white space, and `##[` anywhere."""
    found = []
    for line in re.split(r"\r\n|\r|\n", log):
        visible = "".join(char for char in line if char.isprintable() or char.isspace())
        if match := re.match(r"\s*::([\w-]+)( [^\n]*?)?::(.*)", visible) or re.search(
            r"##\[([\w-]+)([^\]]*)\](.*)", visible
        ):
            found.append((match[1], (match[2] or "").strip(), match[3]))
    return found


class Step:
    """One use of the action."""

    def __init__(self, project, inputs, *arguments, env=None):
        files = {
            name: project.path.parent / name
            for name in ("GITHUB_OUTPUT", "GITHUB_ENV", "GITHUB_PATH", "GITHUB_STEP_SUMMARY")
        }
        for path in files.values():
            path.write_text("")
        variables = {
            f"INPUT_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
            for name, value in inputs.items()
        }
        variables.update({name: str(path) for name, path in files.items()})
        variables.update(
            GITHUB_ACTIONS="true",
            GITHUB_WORKSPACE=str(project.path),
            GITHUB_JOB="build",
            GITHUB_RUN_ATTEMPT="1",
        )
        self.ran = project.cli("action", *arguments, env={**variables, **(env or {})})
        self.code, self.log = self.ran.code, self.ran.stdout + self.ran.stderr
        output, self.env, self.path, self.summary = (path.read_text() for path in files.values())
        self.outputs = parse_pairs(output)
        self.ran.directory = (project.path / self.outputs.get("results-file", "")).parent

    def commands(self, *names):
        return [command for command in commands_in(self.log) if command[0] in names]
