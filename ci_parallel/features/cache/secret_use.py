"""Tells which cached jobs may have put a secret into their outputs, in a form that we cannot find.

The reason is a part of the job's key. So the entry carries it to whatever shares the cache, and an
entry that was stored without it is a miss.
"""

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from ci_parallel.core.bounds import MIB
from ci_parallel.core.globs import parents_of
from ci_parallel.core.text import to_bytes
from ci_parallel.core.values import listing
from ci_parallel.features.cache.declared import Declared
from ci_parallel.features.cache.keys import VIRTUAL_ENVIRONMENT
from ci_parallel.features.cache.storage import KeyParts
from ci_parallel.plan.jobs import Exposure
from ci_parallel.runners.services import Services
from ci_parallel.runners.shell import process

READS_SUSPECT_FILE = "reads the uncommitted"
INHERITS_SECRET = "inherits the secret in"
_SETTING = "its use of a secret"
# File times lag behind the clock by up to this much.
_FILE_CLOCK_SECONDS = 0.01


def secret_use_in(parts: KeyParts) -> str | None:
    """Why the entry must stay on this machine, in words that follow "the job"."""
    return parts.settings.get(_SETTING)


class SecretUse:
    """A run's jobs share it. The methods may run in any thread."""

    def __init__(self, services: Services, exposure: Exposure | None) -> None:
        """With an `exposure`, any file that changes from now on counts as uncommitted too."""
        self._services = services
        self._exposure = exposure
        self._started = time.time() - _FILE_CLOCK_SECONDS
        self._made: set[str] = set()

    def note_made(self, paths: Iterable[str]) -> None:
        """Takes the outputs of a cached job that used no secret."""
        self._made.update(paths)

    def added_to(self, parts: KeyParts, declared: Declared, texts: Sequence[str]) -> KeyParts:
        """`texts` are the job's script and the files that it names."""
        if reason := next(self._reasons(parts, declared, texts), None):
            return parts._replace(settings={**parts.settings, _SETTING: reason})
        return parts

    def _reasons(self, parts: KeyParts, declared: Declared, texts: Sequence[str]) -> Iterator[str]:
        secrets = self._services.secrets
        scope = declared.job.scope
        named = {*re.findall(r"\w+", "\n".join(texts)), *declared.variables}
        named |= scope.env.keys() - scope.exported
        inherited = []
        for name, value in _variables_of(declared, self._services):
            if name in named and secrets.is_secret_variable(name, value):
                yield f"reads the secret in {name}"
            elif self._exposure and not expires_with_job(name, value):
                inherited += [name] if secrets.is_secret_variable(name, value) else []
        if secrets.occur_in([to_bytes(declared.script)]):
            yield "has a secret in its script"
        if self._exposure:
            yield from self._reasons_in_files(parts, scope.files.root, self._exposure)
        if inherited:
            yield f"{INHERITS_SECRET} {listing(inherited)}"
        if any(upstream.uses_secret for upstream in scope.upstream.values()):
            yield "waits for a job that may have stored a secret"

    def _reasons_in_files(self, parts: KeyParts, root: Path, exposure: Exposure) -> Iterator[str]:
        for path in sorted(parts.files.keys() - self._made):
            if not self._is_uncommitted(path, root, exposure):
                continue
            if exposure.suspects_files:
                yield f"{READS_SUSPECT_FILE} {path}"
            elif self._holds_secret(root / path):
                yield f"reads a secret in {path}"

    def _is_uncommitted(self, path: str, root: Path, exposure: Exposure) -> bool:
        is_listed = not exposure.uncommitted.isdisjoint([path, *parents_of(path)])
        is_uncommitted = is_listed or self._is_new(root / path)
        return (is_uncommitted or os.path.isabs(path)) and not _is_installed(path, root)

    def _holds_secret(self, path: Path) -> bool:
        secrets = self._services.secrets
        if not (secrets.count and path.is_file()):
            return False
        with suppress(OSError), path.open("rb") as file:
            return secrets.occur_in(iter(partial(file.read, MIB), b""))
        return True

    def _is_new(self, file: Path) -> bool:
        with suppress(OSError):
            return file.lstat().st_ctime >= self._started
        return False


def _variables_of(declared: Declared, services: Services) -> Iterator[tuple[str, str]]:
    """Yields the job's variables that have a value, less those that `!` leaves out."""
    left_out = [name[1:] for name in declared.variables if name.startswith("!")]
    for key, value in sorted(process.environment(declared.job.scope, services).items()):
        name = os.fsdecode(key)
        if value and not any(fnmatchcase(name, pattern) for pattern in left_out):
            yield name, os.fsdecode(value)


def expires_with_job(name: str, value: str) -> bool:
    """Whether it is one of the tokens that GitHub makes for a job."""
    return name.startswith("ACTIONS_") or value.startswith("ghs_")


def _is_installed(path: str, root: Path) -> bool:
    """A token that fetches packages does not end up in them."""
    return "node_modules" in path.split("/") or any(
        (root / parent / VIRTUAL_ENVIRONMENT).exists() for parent in parents_of(path)
    )
