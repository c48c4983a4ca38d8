"""The files through which a script hands back values: `$GITHUB_OUTPUT` and its three siblings."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from ci_parallel.core.attempts import Export
from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.core.errors import Code, StepError
from ci_parallel.system.scratch import Scratch

VARIABLES = ("GITHUB_OUTPUT", "GITHUB_ENV", "GITHUB_PATH", "GITHUB_STEP_SUMMARY")


class CommandFiles:
    """The files of one attempt. They exist from the start, as the Actions toolkit demands."""

    def __init__(self, scratch: Scratch) -> None:
        """Raises OSError."""
        self._directory = scratch.new_path()
        os.mkdir(self._directory)
        # The path of each file, by the name of its variable.
        self.paths = {name: f"{self._directory}/{name}" for name in VARIABLES}
        for path in self.paths.values():
            Path(path).write_bytes(b"")

    def collect(self) -> tuple[dict[str, str], Export | None]:
        """Returns the job's outputs, and what it hands on to later steps. Raises StepError."""
        return interpret(*map(self._read, VARIABLES))

    def remove(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def _read(self, name: str) -> str:
        path = self.paths[name]
        try:
            # This also passes over a named pipe, which would wait for its writer.
            if not os.stat(path).st_size:
                return ""
            with open(path, "rb") as file:
                data = file.read(MAX_TEXT_BYTES + 1)
        except OSError:  # the job removed it
            return ""
        if len(data) > MAX_TEXT_BYTES:
            raise StepError(Code.TOO_LARGE, f"${name} is larger than the limit of 64 MiB")
        return data.decode("utf-8-sig", errors="surrogateescape")


def parse_pairs(text: str) -> dict[str, str]:
    """Parses `name=value` and `name<<DELIMITER` entries. Raises ValueError."""
    pairs = {}
    lines = enumerate(text.split("\n"), 1)
    for number, line in lines:
        if not line:
            continue
        name, equals, value = line.partition("=")
        if "<<" in name:
            name, _, delimiter = line.partition("<<")
            body = []
            for _, inner in lines:
                if inner == delimiter and delimiter:
                    break
                body.append(inner)
            else:
                raise ValueError(f"the value that starts on line {number} has no closing delimiter")
            value = "\n".join(body)
        elif not equals:
            name = ""
        if not name:
            raise ValueError(f"line {number} is neither NAME=VALUE nor NAME<<DELIMITER")
        pairs[name] = value
    return pairs


def format_pairs(pairs: Mapping[str, str]) -> str:
    """Formats the entries with random delimiters, so that no value can forge another entry."""
    entries = []
    for name, value in pairs.items():
        if "\n" in value or "\r" in value:
            delimiter = f"ci-parallel-{os.urandom(16).hex()}"
            entries.append(f"{name}<<{delimiter}\n{value}\n{delimiter}\n")
        else:
            entries.append(f"{name}={value}\n")
    return "".join(entries)


def interpret(
    output: str, env: str, path: str, summary: str
) -> tuple[dict[str, str], Export | None]:
    """Parses the four files into the job's outputs and what it hands on. Raises StepError."""
    pairs = []
    for name, text in (("GITHUB_OUTPUT", output), ("GITHUB_ENV", env)):
        try:
            pairs.append(parse_pairs(text))
        except ValueError as error:
            raise StepError(Code.OUTPUT_ERROR, f"in ${name}, {error}") from None
    directories = tuple(line for line in reversed(path.split("\n")) if line)
    outputs, variables = pairs
    export = Export(variables, directories, summary) if env or directories or summary else None
    return outputs, export
