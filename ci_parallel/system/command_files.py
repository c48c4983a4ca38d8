"""The files through which a script hands back values: `$GITHUB_OUTPUT` and its three siblings."""

import os
from collections.abc import Mapping

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import Export
from ci_parallel.system.scratch import Scratch

VARIABLES = ("GITHUB_OUTPUT", "GITHUB_ENV", "GITHUB_PATH", "GITHUB_STEP_SUMMARY")


def parse_pairs(text: str) -> dict[str, str]:
    """`name=value` and `name<<DELIMITER` entries. Raises ValueError."""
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
    """No value can end its entry early and forge another: the delimiter is random."""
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
    """From the four files' texts: the job's outputs, and what it hands on. Raises StepError."""
    pairs = []
    for name, text in (("GITHUB_OUTPUT", output), ("GITHUB_ENV", env)):
        try:
            pairs.append(parse_pairs(text))
        except ValueError as error:
            raise StepError(Code.OUTPUT_ERROR, f"in ${name}, {error}") from None
    folders = tuple(line for line in reversed(path.split("\n")) if line)
    return pairs[0], Export(pairs[1], folders, summary) if env or folders or summary else None


class CommandFiles:
    """One job's own set. They exist from the start, as the Actions toolkit demands."""

    def __init__(self, scratch: Scratch) -> None:
        self._paths = [scratch.write(b"") for _ in VARIABLES]
        self.env = {
            name.encode(): os.fsencode(path)
            for name, path in zip(VARIABLES, self._paths, strict=True)
        }
        # Nothing has been written to them, so another job can have them.
        self.is_clean = True

    @property
    def exist(self) -> bool:
        return os.path.exists(self._paths[0])

    def collect(self) -> tuple[dict[str, str], Export | None]:
        texts = [self._read(path) for path in self._paths]
        if self.is_clean:
            return {}, None
        return interpret(*texts)

    def _read(self, path: str) -> str:
        try:
            if not os.stat(path).st_size:
                return ""
            self.is_clean = False
            with open(path, "rb") as file:
                data = file.read(MAX_TEXT_BYTES + 1)
            os.unlink(path)
        except OSError:  # the job removed it
            self.is_clean = False
            return ""
        if len(data) > MAX_TEXT_BYTES:
            name = VARIABLES[self._paths.index(path)]
            raise StepError(Code.TOO_LARGE, f"${name} is larger than the limit of 64 MiB")
        return data.decode("utf-8-sig", errors="replace")
