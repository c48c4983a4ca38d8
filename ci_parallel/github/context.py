"""What GitHub tells a step through its environment."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.values import Json

ACTION_INPUTS = (
    "plan",
    "run",
    "for-each",
    "inputs",
    "set",
    "max-parallel",
    "failure-mode",
    "max-parallel-ceiling",
    "profile",
    "working-directory",
    "output-dir",
    "upload-artifact",
    "artifact-name",
    "retention-days",
    "resume",
    "shard",
    "merge",
    "timings",
    "cache-dir",
    "cache-size",
    "no-cache",
    "mock",
    "progress",
)

TOKEN_HINT = (
    "`comment: true` needs a token; add `GITHUB_TOKEN: ${{ github.token }}` to the workflow "
    "step's `env:`"
)

_WITHHELD = frozenset(
    {"ACTIONS_RUNTIME_TOKEN"}
    | {f"INPUT_{name.upper().replace('-', hyphen)}" for name in ACTION_INPUTS for hyphen in "-_"}
)
# These are the step's own files, or a secret; the context of a workflow does not need them either.
_NOT_IN_CONTEXT = frozenset({"token", "output", "env", "path", "state", "step_summary"})


def is_in_workflow(environ: Mapping[str, str]) -> bool:
    return environ.get("GITHUB_ACTIONS") == "true"


def is_withheld_from_jobs(variable: str) -> bool:
    return variable in _WITHHELD


def github_context(environ: Mapping[str, str]) -> dict[str, Json]:
    context: dict[str, Json] = {
        key: value
        for name, value in environ.items()
        if name.startswith("GITHUB_")
        and (key := name.removeprefix("GITHUB_").lower()) not in _NOT_IN_CONTEXT
    }
    context["event"] = {}
    if path := environ.get("GITHUB_EVENT_PATH"):
        with suppress(OSError, ValueError):
            context["event"] = json.loads(Path(path).read_bytes())
    return context


class PullRequest(Struct, frozen=True):
    repository: str
    number: int
    head: str


def pull_request_in(github: Json) -> PullRequest | None:
    """`github` is what `github_context` gives."""
    with suppress(LookupError, TypeError, ValueError):
        request = github["event"]["pull_request"]
        return PullRequest(github["repository"], int(request["number"]), request["head"]["sha"])
    return None


def relative_to_workspace(path: Path, environ: Mapping[str, str]) -> str:
    """A container's paths mean nothing to later steps, but relative ones hold on both sides."""
    root = Path(environ.get("GITHUB_WORKSPACE") or Path.cwd()).resolve()
    path = path.resolve()
    return str(path.relative_to(root) if path.is_relative_to(root) else path)
