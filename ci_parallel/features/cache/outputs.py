"""Saves a job's outputs and result in a cache entry, and restores them if that loses nothing."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NoReturn

from ci_parallel.core.attempts import AttemptOutput, CacheUse, LogPart, ProcessOutput
from ci_parallel.core.globs import PathPatterns, parents_of
from ci_parallel.core.text import Text, chunks_of, to_bytes
from ci_parallel.core.values import listing
from ci_parallel.features.cache.declared import Declared
from ci_parallel.features.cache.files import (
    Digests,
    OutputFile,
    as_output,
    committed_among,
    ignored_among,
    is_right,
    restore,
)
from ci_parallel.features.cache.storage import Description, EntryReader, KeyParts, write_entry
from ci_parallel.runners.services import Services
from ci_parallel.system.logs import Logs
from ci_parallel.system.scratch import Spool
from ci_parallel.system.tree import Tree, TreeEntry


class NotStorableError(Exception):
    """The job's outputs or result must not be cached. The message says why."""


class Transfer:
    """Copies one job's outputs to or from an entry. The methods block, and raise OSError."""

    def __init__(self, declared: Declared, tree: Tree, services: Services) -> None:
        self._declared = declared
        self._tree = tree
        self._services = services

    def save(
        self, path: Path, parts: KeyParts, on_disk: Sequence[TreeEntry], attempt: AttemptOutput
    ) -> Description:
        """Writes the entry at `path`. Raises NotStorableError."""
        self._reject_secrets("its result", map(to_bytes, _handed_on(attempt)))
        self._reject_secrets("its result", _stdout(attempt))
        self._reject_secrets("its result", _stderr(attempt))
        for name in (*parts.files, *parts.files.values(), *parts.upstream, *parts.settings):
            self._reject_secrets("the name of an input", [to_bytes(name)])
        for file in on_disk:
            self._check_storable(file)
        with write_entry(path) as entry:
            entry.add("stdout", _stdout(attempt))
            entry.add("stderr", _stderr(attempt))
            entry.add("log", self._log(attempt))
            files = [
                as_output(file, partial(entry.add, str(number), self._tree.read(file.path)))
                for number, file in enumerate(on_disk)
            ]
            root = self._tree.root if _hands_on_path(attempt, self._tree.root) else None
            duration, outputs = attempt.duration_ms or 0, attempt.process.outputs or {}
            description = Description(parts, files, duration, outputs, attempt.process.export, root)
            entry.describe(description)
        return description

    def load(
        self, entry: EntryReader, on_disk: Sequence[TreeEntry], digests: Digests
    ) -> AttemptOutput:
        """Replaces the outputs on disk by the entry's. Call it within `read_entry`."""
        description, tree = entry.description, self._tree
        response, line_break = self._text(entry, "stdout")
        stderr, _ = self._text(entry, "stderr")
        restore(
            tree,
            on_disk,
            description.files,
            lambda number: self._member(entry, str(number)),
            digests,
        )
        log_file = None
        if response or line_break or stderr:
            logs, chunks = Logs(self._services.logs.directory, _raise), self._member(entry, "log")
            log_file = logs.write(self._declared.job.key, chunks, self._services.secrets)
        return AttemptOutput(
            response=response,
            duration_ms=description.duration_ms,
            log=LogPart(log_file),
            process=ProcessOutput(
                exit_code=0,
                stderr=stderr,
                line_break=line_break,
                outputs=description.outputs,
                export=description.export,
            ),
            cache=CacheUse(description.key_for_later_jobs),
        )

    def _check_storable(self, file: TreeEntry) -> None:
        self._reject_secrets("the name of an output", [to_bytes(f"{file.path} {file.target}")])
        if file.is_file:
            self._reject_secrets(file.path, self._tree.read(file.path))
        elif file.target is None and not file.is_directory:
            raise NotStorableError(f"{file.path} is no file, directory or link")
        elif file.target and (file.target[0] == "/" or self._tree.leads_outside(file.path)):
            raise NotStorableError(f"the link {file.path} is absolute or leaves the workspace")

    def _reject_secrets(self, what: str, chunks: Iterable[bytes]) -> None:
        if self._services.secrets.occur_in(chunks):
            raise NotStorableError(f"{what} holds a secret")

    def _log(self, attempt: AttemptOutput) -> Iterator[bytes]:
        """Yields the part of the job's log that the last attempt wrote."""
        if attempt.log.file:
            with (self._services.logs.directory / attempt.log.file).open("rb") as log:
                log.seek(attempt.log.start)
                yield from self._tree.chunks(log)

    def _member(self, entry: EntryReader, name: str) -> Iterator[bytes]:
        with entry.open(name) as member:
            yield from self._tree.chunks(member)

    def _text(self, entry: EntryReader, name: str) -> tuple[Text, str]:
        spool = Spool(self._services.scratch)
        for chunk in self._member(entry, name):
            spool.write(chunk)
        return spool.finish()


def _stdout(attempt: AttemptOutput) -> Iterator[bytes]:
    return chain(chunks_of(attempt.response or ""), [attempt.process.line_break.encode()])


def _stderr(attempt: AttemptOutput) -> Iterator[bytes]:
    """Yields stderr and an extra line break, since `Spool` removes one when it is loaded."""
    return chain(chunks_of(attempt.process.stderr or ""), [b"\r\n"])


def _handed_on(attempt: AttemptOutput) -> list[str]:
    """Returns what the job wrote to `$GITHUB_OUTPUT` and its siblings."""
    env, path, summary = attempt.process.export or ({}, (), "")
    pairs = (*(attempt.process.outputs or {}).items(), *env.items())
    return [*(f"{name}={value}" for name, value in pairs), *path, summary]


def _hands_on_path(attempt: AttemptOutput, root: str) -> bool:
    """Whether the result passes the workspace's absolute path on to later steps.

    On stdout, the path counts only at the start of a line or a JSON string. Within a sentence it is
    probably just a log message.
    """
    as_value = re.compile(b'(?:^|")' + re.escape(to_bytes(root)), re.MULTILINE)
    is_printed = any(map(as_value.search, _stdout(attempt)))
    return is_printed or any(root in text for text in _handed_on(attempt))


def _raise(name: str, error: OSError) -> NoReturn:
    raise error


class ExistingOutputs:
    """What is at a job's outputs before it runs: earlier builds, and perhaps the user's own files.

    The methods block, and raise OSError.
    """

    def __init__(self, tree: Tree, patterns: PathPatterns, on_disk: Sequence[TreeEntry]) -> None:
        self.found = on_disk
        self.files = [file for file in on_disk if not file.is_directory]
        self.last_change_ns = max((file.status.st_ctime_ns for file in self.files), default=0)
        self._build_info = _find_build_info(tree, patterns)

    def why_not_replaceable(
        self,
        tree: Tree,
        wanted: Sequence[OutputFile],
        *,
        recorded: Callable[[], Sequence[OutputFile]],
        is_incremental: bool,
        digests: Digests,
        environ: Mapping[str, str],
    ) -> str | None:
        """Says why a hit must not replace the existing files by the `wanted` ones.

        `recorded` returns the outputs of an earlier entry, which are safe to replace.
        """
        by_path = {output.path: output for output in wanted}
        at_risk = _differing(tree, self.files, by_path, digests)
        if not at_risk:
            return None
        unrestored = [file for file in self._build_info if file.path not in by_path]
        if is_incremental or unrestored:
            # The tool would take the restored files for those that it wrote last, and keep them.
            return "it builds incrementally, and its outputs are from another build"
        at_risk = _differing(tree, at_risk, {output.path: output for output in recorded()}, digests)
        # A file that the entry lacks may well be handwritten, so it is not removed.
        replaced = [file for file in at_risk if file.path in by_path]
        safe = ignored_among(tree, [file.path for file in replaced], environ)
        safe |= committed_among(tree, [file for file in replaced if file.path not in safe], environ)
        lost = [file.path for file in at_risk if file.path not in safe]
        return f"a hit would lose {listing(lost, most=3)}" if lost else None

    def unwritten(self, on_disk: Sequence[TreeEntry]) -> list[str]:
        """Takes the outputs after the job has run, and returns those that it did not touch."""
        stamps = {file.path: file.stamp for file in self.files}
        return [file.path for file in on_disk if stamps.get(file.path) == file.stamp]

    def updated_build_info(self, tree: Tree, patterns: PathPatterns) -> list[str]:
        """Returns the `.tsbuildinfo` files that the job has updated.

        With such a file, tsc writes only what has changed, even if its other outputs are gone.
        """
        stamps = {file.path: file.stamp for file in self._build_info}
        current = _find_build_info(tree, patterns) if stamps else ()
        return [file.path for file in current if stamps.get(file.path, file.stamp) != file.stamp]


def _differing(
    tree: Tree, files: Sequence[TreeEntry], outputs: Mapping[str, OutputFile], digests: Digests
) -> list[TreeEntry]:
    return [file for file in files if not is_right(tree, file, outputs.get(file.path), digests)]


def _find_build_info(tree: Tree, patterns: PathPatterns) -> list[TreeEntry]:
    """Finds tsc's `.tsbuildinfo` files, which by default lie beside its output directory."""
    bases = (parents_of(output.base) for output in patterns.globs)
    files = []
    for directory in {parents[-1] if parents else "" for parents in bases}:
        try:
            names = os.listdir(tree.absolute(directory))
        except OSError:
            continue
        for name in [name for name in names if name.endswith(".tsbuildinfo")]:
            path = os.path.join(directory, name)
            files.append(TreeEntry(path, os.lstat(tree.absolute(path))))
    return files
