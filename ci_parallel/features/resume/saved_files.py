"""Keeps a reused answer from undoing a person's correction of a `save_to` file."""

import hashlib
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, count, starmap
from pathlib import Path
from typing import NamedTuple

from ci_parallel.core.events import Notice
from ci_parallel.core.files import Provenance
from ci_parallel.core.values import listing, plural
from ci_parallel.store.directory import REPLACED, SAVED
from ci_parallel.system.files import atomic_write, sha256_of
from ci_parallel.system.scratch import Scratch
from ci_parallel.system.workspace import Workspace

_VERSION = 1
_MOST_KEPT = 100_000


class _Save(NamedTuple):
    """One write by `save_to`, as digests of the path, the new content and the old content."""

    path: str
    wrote: str
    # It is None if there was no file, or if the content stayed the same.
    replaced: str | None


class SavedFiles:
    """`saved.jsonl`: what `save_to` has written, from which a later run can tell a person's edit.

    It also records which files the plan made before which step: see `MadeFiles`.

    It holds only digests, even of the paths, since a name or a file may contain a secret. Methods
    take paths relative to the workspace, and contents as their SHA-256.
    """

    def __init__(self, directory: Path, earlier: Iterable[Path]) -> None:
        """`directory` is this run's, and `earlier` are those of the runs that it resumes."""
        self.directory = directory
        self._file = directory / SAVED
        self._saves: dict[_Save, None] = {}
        # By path: every content that has been written there.
        self._written: dict[str, set[str]] = {}
        self._replaced: set[tuple[str, str | None]] = set()
        self._made: dict[str, None] = {}
        # For a file that was saved more than once: what the last run to write it had for it.
        self._latest: dict[str, list[str]] = {}
        # For an edit that was replaced, by path and content: what it was a correction of.
        self._corrected: dict[tuple[str, str], list[str]] = {}
        for run in (*earlier, directory):
            self._read(run / SAVED)

    def __bool__(self) -> bool:
        return bool(self._saves)

    def has_path(self, path: str) -> bool:
        return _digest(path) in self._written

    def has_written(self, path: str, content: str | None) -> bool:
        return content in self._written.get(_digest(path), ())

    def has_replaced(self, path: str, content: str) -> bool:
        return (_digest(path), content) in self._replaced

    def add(self, path: str, wrote: str, replaced: str | None) -> None:
        """Records a write."""
        save = _Save(_digest(path), wrote, None if replaced == wrote else replaced)
        if save not in self._saves:
            self._remember(save)
            self._append(_line_of(save))

    def latest(self, path: str) -> Collection[str]:
        """The contents that were saved there, and that no later run has replaced."""
        name = _digest(path)
        return self._latest.get(name) or self._written.get(name, ())

    def set_latest(self, path: str, contents: Iterable[str]) -> None:
        name = _digest(path)
        self._latest[name] = latest = sorted(contents)
        self._append(_latest_line(name, latest))

    def corrected_by(self, path: str, edit: str) -> Collection[str]:
        return self._corrected.get((_digest(path), edit), ())

    def add_correction(self, path: str, edit: str) -> None:
        """Records what an edit corrects, for when git brings it back with its source."""
        key = _digest(path), edit
        self._corrected[key] = contents = sorted(self.latest(path))
        self._append(_correction_line(key, contents))

    def was_made(self, step: str, path: str) -> bool:
        return _digest(f"{step}\0{path}") in self._made

    def add_made(self, step: str, path: str) -> None:
        """Records that a file was written before the step started."""
        if (made := _digest(f"{step}\0{path}")) not in self._made:
            self._made[made] = None
            self._append(_made_line(made))

    def write(self) -> None:
        """Starts this run's file with what the earlier runs saved. Raises OSError."""
        if self._saves or self._made:
            with atomic_write(self._file) as file:
                file.writelines(map(_line_of, list(self._saves)[-_MOST_KEPT:]))
                file.writelines(map(_made_line, list(self._made)[-_MOST_KEPT:]))
                file.writelines(starmap(_latest_line, list(self._latest.items())[-_MOST_KEPT:]))
                corrections = list(self._corrected.items())[-_MOST_KEPT:]
                file.writelines(starmap(_correction_line, corrections))

    def _append(self, line: bytes) -> None:
        # If the output directory cannot be written, the turn log reports that.
        with suppress(OSError), self._file.open("ab") as file:
            file.write(line)

    def _read(self, file: Path) -> None:
        with suppress(OSError), file.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, TypeError, KeyError):  # a kill may cut a line short
                    if (fields := json.loads(line))["version"] != _VERSION:
                        continue
                    if fields.get("is_made"):
                        self._made[fields["path"]] = None
                    elif "latest" in fields:
                        self._latest[fields["path"]] = list(fields["latest"])
                    elif "corrects" in fields:
                        self._corrected[fields["path"], fields["edit"]] = list(fields["corrects"])
                    else:
                        self._remember(_Save(*(fields[name] for name in _Save._fields)))

    def _remember(self, save: _Save) -> None:
        self._saves[save] = None
        self._written.setdefault(save.path, set()).add(save.wrote)
        self._replaced.add((save.path, save.replaced))


def _line(**fields: object) -> bytes:
    return json.dumps({"version": _VERSION, **fields}).encode() + b"\n"


def _line_of(save: _Save) -> bytes:
    return _line(**save._asdict())


def _made_line(made: str) -> bytes:
    return _line(path=made, is_made=True)


def _latest_line(path: str, contents: list[str]) -> bytes:
    return _line(path=path, latest=contents)


def _correction_line(key: tuple[str, str], contents: list[str]) -> bytes:
    return _line(path=key[0], edit=key[1], corrects=contents)


def _digest(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


class RunWorkspace(Workspace):
    """The run's workspace, in which `save_to` respects a person's edits to a saved file.

    A reused answer leaves an edited file alone. A new answer replaces it, and a copy is kept.
    """

    def __init__(
        self, root: Path, scratch: Scratch, history: SavedFiles, *, boundary: Path | None = None
    ) -> None:
        super().__init__(root, scratch, boundary=boundary)
        self.history = history
        # The edited files that a new answer has replaced.
        self.replaced: list[str] = []
        # The path and digest of each file as `save_to` left it, until `MadeFiles` takes them.
        self.recent_saves: list[tuple[str, str]] = []
        # By path: the contents that this run has saved, or held back for a correction's sake.
        self._contents: dict[str, set[str]] = defaultdict(set)

    def save(
        self, path: str, chunks: Iterable[bytes], provenance: Provenance | None = None
    ) -> None:
        target = Path(self.target(path))
        name, digest = os.path.relpath(target, self.root), hashlib.sha256()
        existing = sha256_of(target) if target.is_file() else None
        if existing and provenance and (provenance.is_reused or provenance.is_reply):
            chunks = list(chunks)
            new = hashlib.sha256(b"".join(chunks)).hexdigest()
            if provenance.is_reused and self._is_corrected(name, existing, new):
                self._note_content(name, new)
                self.spared[path] = None
                self.recent_saves.append((name, existing))
                return
            # With no history, as in a new clone, any other file may be somebody's correction.
            if provenance.is_reply and new != existing and not self.history.has_path(name):
                self._keep_copy(name, target)

        is_edited = existing and self.history.has_path(name) and not self._is_known(name, existing)
        if is_edited:
            self._keep_copy(name, target)

        def hashed(chunk: bytes) -> bytes:
            digest.update(chunk)
            return chunk

        super().save(path, map(hashed, chunks))
        wrote = digest.hexdigest()
        if existing and is_edited and wrote not in self.history.latest(name):
            self.history.add_correction(name, existing)
        self.spared.pop(path, None)
        self.recent_saves.append((name, wrote))
        self._note_content(name, wrote)
        self.history.add(name, wrote, existing)

    def _note_content(self, name: str, content: str) -> None:
        self._contents[name].add(content)
        if self.history.has_path(name) and content not in self.history.latest(name):
            self.history.set_latest(name, self._contents[name])

    def is_left_from_earlier_run(self, path: str) -> bool:
        """Whether an earlier run's `save_to` left the file like this, and no save has since."""
        name = os.path.relpath(path, self.root)
        if path in self.saved or not self.history.has_path(name):
            return False
        return self.history.has_written(name, sha256_of(Path(path)))

    def notices(self) -> Iterator[Notice]:
        """Reports the edited files that were replaced or left alone, once the run has ended."""
        yield from self._replaced_notices()
        if spared := list(self.spared):
            yield Notice(
                f"`save_to` kept {plural(len(spared), 'file')} that changed after the reused "
                f"answer was saved: {listing(spared)}. Delete one to get the stored answer back"
            )

    def _replaced_notices(self) -> Iterator[Notice]:
        if replaced := self.replaced:
            yield Notice(
                f"`save_to` replaced {plural(len(replaced), 'file')} that it had not written: "
                f"{listing(replaced)}. Copies are in {self.history.directory / REPLACED}"
            )

    def _is_corrected(self, name: str, existing: str, new: str) -> bool:
        """Whether a person has changed `new` to `existing`, after it was saved here."""
        is_new_edit = new in self.history.latest(name) and not self._is_known(name, existing)
        return is_new_edit or new in self.history.corrected_by(name, existing)

    def _is_known(self, name: str, content: str) -> bool:
        """Whether `save_to` has written or replaced this content before.

        Replaced content is no correction, since a fresh checkout has it too.
        """
        return self.history.has_written(name, content) or self.history.has_replaced(name, content)

    def _keep_copy(self, name: str, file: Path) -> None:
        """Copies an edited file that is about to be replaced. The copy is never uploaded."""
        first = self.history.directory / REPLACED / name
        # The copies of earlier edits stay.
        later = (Path(f"{first}.{number}") for number in count(2))
        copy = next(path for path in chain([first], later) if not os.path.exists(path))
        if str(file) not in self.saved and not name.startswith("../"):
            with suppress(OSError):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
                self.replaced.append(name)
