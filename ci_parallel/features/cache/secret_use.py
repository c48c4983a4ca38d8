"""Tells which cached jobs may have put a secret into their outputs, in a form that we cannot find.

The reason is a part of the job's key. So the entry carries it to whatever shares the cache, and an
entry that was stored without it is a miss.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from ci_parallel.core.globs import parents_of
from ci_parallel.core.text import to_bytes
from ci_parallel.features.cache.declared import Declared
from ci_parallel.features.cache.storage import KeyParts
from ci_parallel.runners.services import Services
from ci_parallel.runners.shell import process

READS_SUSPECT_FILE = "reads the uncommitted"
_SETTING = "its use of a secret"


def secret_use_in(parts: KeyParts) -> str | None:
    """Why the entry must stay on this machine, in words that follow "the job"."""
    return parts.settings.get(_SETTING)


class SecretUse:
    """A run's jobs share it. The methods may run in any thread."""

    def __init__(self, services: Services, suspect_files: Iterable[str]) -> None:
        """`suspect_files` may hold a secret that we do not know. They are relative paths."""
        self._services = services
        self._suspect_files = set(suspect_files)

    def note_made(self, paths: Iterable[str]) -> None:
        """Takes a cached job's outputs, which no longer hold what was there before the run."""
        self._suspect_files.difference_update(paths)

    def added_to(self, parts: KeyParts, declared: Declared, texts: Sequence[str]) -> KeyParts:
        """`texts` are the job's script and the files that it names."""
        if reason := next(self._reasons(parts, declared, texts), None):
            return parts._replace(settings={**parts.settings, _SETTING: reason})
        return parts

    def _reasons(self, parts: KeyParts, declared: Declared, texts: Sequence[str]) -> Iterator[str]:
        secrets = self._services.secrets
        for name, value in _variables_read(declared, texts, self._services):
            if value and secrets.is_secret_variable(name, value):
                yield f"reads the secret in {name}"
        if secrets.occur_in([to_bytes(declared.script)]):
            yield "has a secret in its script"
        for path in sorted(parts.files) if self._suspect_files else ():
            if os.path.isabs(path) or not self._suspect_files.isdisjoint([path, *parents_of(path)]):
                yield f"{READS_SUSPECT_FILE} {path}"
        if any(upstream.uses_secret for upstream in declared.job.scope.upstream.values()):
            yield "waits for a job that may have stored a secret"


def _variables_read(
    declared: Declared, texts: Sequence[str], services: Services
) -> Iterator[tuple[str, str]]:
    """Yields the variables that the job names or the plan sets, less those that `!` leaves out."""
    scope = declared.job.scope
    names = {*re.findall(r"\w+", "\n".join(texts)), *declared.variables}
    names |= scope.env.keys() - scope.exported
    left_out = [name[1:] for name in declared.variables if name.startswith("!")]
    env = process.environment(scope, services)
    for name in sorted(names.intersection(map(os.fsdecode, env))):
        if not any(fnmatchcase(name, pattern) for pattern in left_out):
            yield name, os.fsdecode(env[os.fsencode(name)])
