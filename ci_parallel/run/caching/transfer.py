"""From a job's outputs and result to an entry, and back. All of it blocks."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NoReturn

from ci_parallel.core.results import AttemptOutput
from ci_parallel.core.text import Text, chunks_of, to_bytes
from ci_parallel.run.caching.declared import Declared
from ci_parallel.runners.services import Services
from ci_parallel.store.cache.entry import Description, Entry, write_entry
from ci_parallel.store.cache.key import KeyParts
from ci_parallel.system.file_sets.inputs import Digests
from ci_parallel.system.file_sets.outputs import as_output, restore
from ci_parallel.system.file_sets.tree import Found, Tree
from ci_parallel.system.logs import Logs
from ci_parallel.system.scratch import Spool


class NotStorableError(Exception):
    """The message says why."""


class Transfer:
    """Its methods raise OSError."""

    def __init__(self, declared: Declared, tree: Tree, services: Services) -> None:
        self._declared = declared
        self._tree = tree
        self._services = services

    def save(
        self, path: Path, parts: KeyParts, found: Sequence[Found], attempt: AttemptOutput
    ) -> Description:
        """Raises NotStorableError."""
        self._refuse_secrets("its result", map(to_bytes, _handed_on(attempt)))
        self._refuse_secrets("its result", _stdout(attempt))
        self._refuse_secrets("its result", _stderr(attempt))
        for name in (*parts.files, *parts.files.values(), *parts.upstream, *parts.settings):
            self._refuse_secrets("the name of an input", [to_bytes(name)])
        for one in found:
            self._check(one)
        with write_entry(path) as entry:
            entry.add("stdout", _stdout(attempt))
            entry.add("stderr", _stderr(attempt))
            entry.add("log", self._log(attempt))
            files = [
                as_output(file, partial(entry.add, str(number), self._tree.read(file.path)))
                for number, file in enumerate(found)
            ]
            root = self._tree.root if _hands_on_path(attempt, self._tree.root) else None
            duration, outputs = attempt.duration_ms or 0, attempt.outputs or {}
            description = Description(parts, files, duration, outputs, attempt.export, root)
            entry.describe(description)
        return description

    def load(self, entry: Entry, found: Sequence[Found], digests: Digests) -> AttemptOutput:
        """`found` are the outputs as they are now. Call it within `read_entry`."""
        description, tree = entry.description, self._tree
        response, line_break = self._text(entry, "stdout")
        stderr, _ = self._text(entry, "stderr")
        restore(tree, found, description.files, lambda at: self._member(entry, str(at)), digests)
        log_file = None
        if response or line_break or stderr:
            logs, chunks = Logs(self._services.logs.directory, _raise), self._member(entry, "log")
            log_file = logs.write(self._declared.job.key, chunks, self._services.secrets)
        return AttemptOutput(
            response=response,
            line_break=line_break,
            stderr=stderr,
            log_file=log_file,
            exit_code=0,
            duration_ms=description.duration_ms,
            outputs=description.outputs,
            export=description.export,
            cache_key=description.key_for_later_jobs,
        )

    def _check(self, found: Found) -> None:
        self._refuse_secrets("the name of an output", [to_bytes(f"{found.path} {found.target}")])
        if found.is_file:
            self._refuse_secrets(found.path, self._tree.read(found.path))
        elif found.target is None and not found.is_directory:
            raise NotStorableError(f"{found.path} is no file, directory or link")
        elif found.target and (found.target[0] == "/" or self._tree.leads_outside(found.path)):
            raise NotStorableError(f"the link {found.path} is absolute or leaves the workspace")

    def _refuse_secrets(self, what: str, chunks: Iterable[bytes]) -> None:
        if self._services.secrets.occur_in(chunks):
            raise NotStorableError(f"{what} holds a secret")

    def _log(self, attempt: AttemptOutput) -> Iterator[bytes]:
        """Of the last attempt."""
        if attempt.log_file:
            with (self._services.logs.directory / attempt.log_file).open("rb") as log:
                log.seek(attempt.log_start)
                yield from self._tree.chunks(log)

    def _member(self, entry: Entry, name: str) -> Iterator[bytes]:
        with entry.open(name) as member:
            yield from self._tree.chunks(member)

    def _text(self, entry: Entry, name: str) -> tuple[Text, str]:
        spool = Spool(self._services.scratch)
        for chunk in self._member(entry, name):
            spool.write(chunk)
        return spool.finish()


def _stdout(attempt: AttemptOutput) -> Iterator[bytes]:
    return chain(chunks_of(attempt.response or ""), [attempt.line_break.encode()])


def _stderr(attempt: AttemptOutput) -> Iterator[bytes]:
    """With a line break for `Spool` to take off again."""
    return chain(chunks_of(attempt.stderr or ""), [b"\r\n"])


def _handed_on(attempt: AttemptOutput) -> list[str]:
    """What the job wrote to `$GITHUB_OUTPUT` and its siblings."""
    env, path, summary = attempt.export or ({}, (), "")
    pairs = (*(attempt.outputs or {}).items(), *env.items())
    return [*(f"{name}={value}" for name, value in pairs), *path, summary]


def _hands_on_path(attempt: AttemptOutput, root: str) -> bool:
    """On stdout, only as a line or a JSON string. Within a sentence it is likely just a log."""
    as_value = re.compile(b'(?:^|")' + re.escape(to_bytes(root)), re.MULTILINE)
    is_printed = any(map(as_value.search, _stdout(attempt)))
    return is_printed or any(root in text for text in _handed_on(attempt))


def _raise(name: str, error: OSError) -> NoReturn:
    raise error
