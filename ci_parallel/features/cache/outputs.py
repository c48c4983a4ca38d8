"""A job's outputs: what is there before it runs, and their way into an entry and back."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NoReturn

from ci_parallel.core.globs import PathPatterns, parents_of
from ci_parallel.core.results import AttemptOutput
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
from ci_parallel.features.cache.storage import Description, Entry, KeyParts, write_entry
from ci_parallel.runners.services import Services
from ci_parallel.system.logs import Logs
from ci_parallel.system.scratch import Spool
from ci_parallel.system.tree import Tree, TreeEntry

# From a job's outputs and result to an entry, and back. All of it blocks.


class NotStorableError(Exception):
    """The message says why."""


class Transfer:
    """Its methods raise OSError."""

    def __init__(self, declared: Declared, tree: Tree, services: Services) -> None:
        self._declared = declared
        self._tree = tree
        self._services = services

    def save(
        self, path: Path, parts: KeyParts, found: Sequence[TreeEntry], attempt: AttemptOutput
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

    def load(self, entry: Entry, found: Sequence[TreeEntry], digests: Digests) -> AttemptOutput:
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

    def _check(self, found: TreeEntry) -> None:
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


# What is at a job's outputs before it runs: earlier builds, and perhaps the user's own files.


class ExistingOutputs:
    """Its methods block, and raise OSError."""

    def __init__(self, tree: Tree, patterns: PathPatterns, found: Sequence[TreeEntry]) -> None:
        self.found = found
        self.files = [file for file in found if not file.is_directory]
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
        """Why a hit must not turn these into the `wanted`. `recorded` are an earlier entry's."""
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

    def unwritten(self, found: Sequence[TreeEntry]) -> list[str]:
        """Of the outputs after a run, those that it has not touched."""
        stamps = {file.path: file.stamp for file in self.files}
        return [file.path for file in found if stamps.get(file.path) == file.stamp]

    def updated_build_info(self, tree: Tree, patterns: PathPatterns) -> list[str]:
        """With one, tsc writes only what has changed, even if its other outputs are gone."""
        stamps = {file.path: file.stamp for file in self._build_info}
        current = _find_build_info(tree, patterns) if stamps else ()
        return [file.path for file in current if stamps.get(file.path, file.stamp) != file.stamp]


def _differing(
    tree: Tree, files: Sequence[TreeEntry], outputs: Mapping[str, OutputFile], digests: Digests
) -> list[TreeEntry]:
    return [file for file in files if not is_right(tree, file, outputs.get(file.path), digests)]


def _find_build_info(tree: Tree, patterns: PathPatterns) -> list[TreeEntry]:
    """By default, tsc keeps its state beside the directory of its outputs."""
    bases = (parents_of(output.base) for output in patterns.globs)
    found = []
    for directory in {parents[-1] if parents else "" for parents in bases}:
        try:
            names = os.listdir(tree.absolute(directory))
        except OSError:
            continue
        for name in [name for name in names if name.endswith(".tsbuildinfo")]:
            path = os.path.join(directory, name)
            found.append(TreeEntry(path, os.lstat(tree.absolute(path))))
    return found
