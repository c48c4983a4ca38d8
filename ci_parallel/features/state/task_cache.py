"""Chooses what goes from an archive into the local task cache, and back into the next archive.

The local cache may be another step's too, or have outlived earlier runs. So a restored entry never
replaces one that is there, and an archive takes only the entries that its own step has used.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ci_parallel.core.bounds import MAX_TEXT_BYTES, MIB
from ci_parallel.features.cache.secret_use import secret_use_in
from ci_parallel.features.cache.storage import CacheDirectory, DamagedError, read_entry
from ci_parallel.system.archives import ArchiveError
from ci_parallel.system.files import read_bounded
from ci_parallel.system.git.status import GitError, git
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.tasks import CheckStop

INDEX = "index.json"
# An entry is dropped once so many archives in a row have been saved without using it. A job's
# latest entry stays longer, since a run of only the affected packages leaves most of them unused.
_KEPT_FOR = 3
_LATEST_KEPT_FOR = 50

# These become file names.
_Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class ArchiveIndex(Struct, frozen=True):
    """The content of `index.json`."""

    version: Literal[1] = 1
    # For each entry's key: how many archives have been saved since a run used it.
    ages: dict[_Digest, Annotated[int, Meta(ge=0, le=_LATEST_KEPT_FOR)]] = {}
    # The key that each job used last, from which a miss is explained.
    latest: dict[_Digest, _Digest] = {}


class ArchiveContents(Struct, frozen=True):
    """What the next archive holds."""

    index: ArchiveIndex
    files: list[Path]
    # How many entries were left out because they hold a secret.
    withheld: int


class TaskCache:
    """The methods block, and raise OSError."""

    def __init__(self, directory: CacheDirectory, secrets: Secrets) -> None:
        self.directory = directory
        self._secrets = secrets
        self._restored = ArchiveIndex()
        self._at_start: dict[str, os.stat_result] = {}
        self._secrets_at_start = 0
        # Set by `select`: how many entries stay on this machine, for each use of a secret.
        self.secret_uses = Counter[str]()

    def take_in(self, unpacked: Path, check_stop: CheckStop) -> int:
        """Adds an archive's entries, and returns how many it has. Also raises ArchiveError."""
        try:
            index = msgspec.json.decode(
                read_bounded(unpacked / INDEX, MAX_TEXT_BYTES), type=ArchiveIndex
            )
        except (OSError, ValueError, msgspec.DecodeError):
            raise ArchiveError("the archive's index is damaged") from None
        archived = CacheDirectory(unpacked, self.directory.most_bytes)
        ages = {key: age for key, age in index.ages.items() if archived.entry(key).is_file()}
        for key, age in ages.items():
            check_stop()
            self.directory.adopt(archived.entry(key), key, age)
        for job, key in index.latest.items():
            self.directory.adopt_latest(job, key)
        self._restored = ArchiveIndex(ages=ages)
        return len(ages)

    def note_start(self) -> None:
        """Call it just before the run, so that `select` can tell which entries that has used."""
        self._at_start = self.directory.entries()
        self._secrets_at_start = self._secrets.count

    def select(self, check_stop: CheckStop) -> ArchiveContents | None:
        """Returns None if the restored archive has all that the run used and that may be saved."""
        entries, before = self.directory.entries(), self._at_start
        # An entry is stored by a rename, and a hit renews its time.
        written = {
            key
            for key, status in entries.items()
            if key not in before or status.st_ino != before[key].st_ino
        }
        used = written | {
            key for key in entries.keys() - written if entries[key].st_mtime != before[key].st_mtime
        }
        uses = {key: use for key in sorted(used) if (use := self._secret_use(key))}
        self.secret_uses = Counter(uses.values())
        written, used = written - uses.keys(), used - uses.keys()
        new = written | (used - self._restored.ages.keys())
        if not new:
            return None

        latest = self.directory.latest_keys()
        latest_keys = set(latest.values())
        ages = {
            key: age + 1
            for key, age in self._restored.ages.items()
            if key in entries and age + 1 < (_LATEST_KEPT_FOR if key in latest_keys else _KEPT_FOR)
        } | dict.fromkeys(used, 0)
        # The run has checked its own entries for the secrets that it knew from the start.
        late = self._secrets.added_after(self._secrets_at_start)
        kept = {
            key: age
            for key, age in sorted(ages.items())
            if not (late if key in written else self._secrets).occur_in(
                _chunks(self.directory.entry(key), check_stop)
            )
        }
        withheld = ages.keys() - kept.keys()
        if new <= withheld and withheld.isdisjoint(self._restored.ages):
            return None
        index = ArchiveIndex(
            ages=kept, latest={job: key for job, key in latest.items() if key in kept}
        )
        return ArchiveContents(index, list(map(self.directory.entry, kept)), len(withheld))

    def _secret_use(self, key: str) -> str | None:
        with suppress(DamagedError), read_entry(self.directory.entry(key)) as entry:
            return secret_use_in(entry.description.parts)
        return None


def uncommitted_files(checkout: Path, workspace: Path, environ: Mapping[str, str]) -> list[str]:
    """Lists what earlier steps have added to the checkout or edited, relative to the workspace.

    A directory stands for all that it holds, and the checkout's parent for all that is outside.
    If git cannot tell, everything counts. Blocks.
    """
    try:
        listed = git(checkout, environ, "ls-files", "-z", "--others", "--modified")
        paths = list(filter(None, os.fsdecode(listed).split("\0")))
    except GitError:
        return ["..", *os.listdir(workspace)]
    return [os.path.relpath(checkout / path, workspace) for path in ("..", *paths)]


def _chunks(path: Path, check_stop: CheckStop) -> Iterator[bytes]:
    """An entry is not compressed, so a secret in any of its members shows in its bytes."""
    with path.open("rb") as file:
        while chunk := file.read(MIB):
            check_stop()
            yield chunk
