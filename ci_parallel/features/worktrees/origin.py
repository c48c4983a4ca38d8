"""The snapshot that worktrees are made from, and the patches that are made against it."""

import hashlib
import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.results import Changes
from ci_parallel.core.structs import replace
from ci_parallel.runners.services import Services
from ci_parallel.system.files import atomic_write, reason
from ci_parallel.system.git.snapshots import Conversions, Directories, Snapshot
from ci_parallel.system.git.store import Index
from ci_parallel.system.logs import patch_name
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.scratch import FileText


class StoredChange(NamedTuple):
    """A record of `patches/applied.json`, which `history.py` explains.

    Most records say how an `apply` or other steps changed the workspace from `base` to `tree`. Two
    kinds have no `tree`: the open record of a run that has not ended, and a reduced tree.
    """

    # The key of the `apply`, or of the step that found the change. It is empty at the end of a run.
    key: str
    # The ids of the git trees before and after the change.
    base: str
    tree: str
    # The fingerprints of the worktree steps whose patches it applied.
    steps: Sequence[str] = ()
    # The changed index entries, in the format of `git update-index --index-info`.
    entries: Sequence[str] = ()
    # False from just before the first file is written until the `apply` has completed.
    is_written: bool = True
    # The commit that was checked out.
    head: str | None = None
    # An open record has a digest of the workspace's path, the time at which the run saved the
    # record, and the time by which the run was dead.
    workspace: str = ""
    opened_at: float = 0
    killed_at: float = 0
    # A reduced tree has the id of `base` without the paths in `entries`, whose edits do not count.
    essence: str = ""


class Applied(Struct, frozen=True):
    """An `apply` of an earlier run whose change is still in the workspace, at least in part."""

    change: StoredChange
    # These two are set only if the workspace is not as that run left it. They hold the paths that
    # differ, and the trees from which the applied steps may have started.
    edited: frozenset[str] = frozenset()
    earlier_trees: Sequence[str] = ()


class Origin(Struct, frozen=True):
    """A snapshot of the workspace's repository, with what is known about how it came to be.

    Git's paths are relative to the top of the repository, and a plan's to the workspace. `from_top`
    and `from_workspace` convert between the two.
    """

    services: Services
    directories: Directories
    snapshot: Snapshot
    # The workspace's path within the repository, which is "." if it is the top.
    prefix: str
    # The paths that ci-parallel itself writes, relative to the top of the repository.
    own_paths: Sequence[str]
    # The applies of earlier runs that this run has not yet reached, latest first.
    applies: Sequence[Applied] = ()
    # The trees that earlier runs went through on their way to this one, latest first.
    earlier_trees: Sequence[str] = ()
    # The paths that the globs of a `copy` or `link` match, so that a loop searches only once.
    matches: dict[tuple[str, ...], list[str]] = field(default_factory=dict)
    # The directories from which Python imports the repository's code.
    import_paths: Sequence[str] = ()

    @property
    def root(self) -> Path:
        return self.snapshot.store.root

    def holds(self, applied: Applied, fingerprint: str | None, files: Iterable[str]) -> bool:
        """Whether `applied` has the patch with this fingerprint, and its files are unedited."""
        is_untouched = applied.edited.isdisjoint(map(self.from_top, files))
        return fingerprint in applied.change.steps and is_untouched

    def is_applied(self, patch: Changes) -> bool:
        """Whether an earlier run applied the patch, and nobody has edited its files since."""
        return any(self.holds(applied, patch.fingerprint, patch.files) for applied in self.applies)

    def paths_applied_by(self, applied: Applied, patches: Iterable[Changes]) -> set[str]:
        """Returns the paths of those patches that `applied` holds, relative to the top."""
        held = (patch for patch in patches if self.holds(applied, patch.fingerprint, patch.files))
        return {self.from_top(path) for patch in held for path in patch.files}

    async def tree_with(self, entries: Sequence[str], base: str | None = None) -> str:
        """Returns the id of `base`, or of the snapshot's tree, with these index entries put in."""
        store, index_path = self.snapshot.store, self.directories.new_path()
        return await store.tree_with(base or self.snapshot.tree, entries, index_path)

    def from_top(self, path: str) -> str:
        """Makes a workspace-relative path relative to the top of the repository."""
        return posixpath.normpath(posixpath.join(self.prefix, path))

    def from_workspace(self, path: str) -> str:
        """Makes a path from the top of the repository relative to the workspace."""
        return posixpath.relpath(f"/{path}", f"/{self.prefix}")


@contextmanager
def reporting_os_errors(action: str, code: Code = Code.GIT_ERROR) -> Iterator[None]:
    """Turns an OSError into a StepError that says which action failed."""
    try:
        yield
    except OSError as error:
        raise StepError(code, f"cannot {action}: {reason(error)}") from None


class Patch(Struct, frozen=True):
    """The bytes of a git patch, with what is needed to decide whether it may be stored."""

    data: bytes = b""
    # The patch with binary files written out as text, so that a secret in one can be found.
    searchable: bytes = b""
    # Whether it shows content that a git filter keeps out of the repository, as git-crypt does.
    shows_hidden: bool = False

    @classmethod
    def joined(cls, parts: Sequence["Patch"]) -> "Patch":
        """Concatenates patches, which `git apply` then applies in order."""
        return cls(
            b"".join(part.data for part in parts),
            b"".join(part.searchable for part in parts),
            any(part.shows_hidden for part in parts),
        )

    def holds_secret(self, secrets: Secrets) -> bool:
        return any(secrets.find(self.searchable))

    def adds_secret(self, secrets: Secrets) -> bool:
        """Whether the patch adds a secret. One that it only moves or removes does not count."""
        if not self.holds_secret(secrets):
            return False
        lines = self.searchable.split(b"\n")

        def count_secrets(sign: bytes, mode_line: bytes) -> Counter[bytes]:
            content = (line[1:] for line in lines if line.startswith(sign))
            names = (header for header, line in pairwise(lines) if line.startswith(mode_line))
            text = b"\n".join([*content, *names])
            return Counter(text[start:end] for start, end in secrets.find(text))

        return bool(
            count_secrets(b"+", b"new file mode") - count_secrets(b"-", b"deleted file mode")
        )


async def diff(index: Index, base: str, origin: Origin) -> tuple[list[str], Patch]:
    """Returns the paths at which the index differs from `base`, from the top, and the patch."""
    paths, data = await index.diff(base)
    searchable, is_binary = data, b"\nGIT binary patch\n" in data
    if is_binary and origin.services.secrets.spellings:
        # Without its NULs, a secret in UTF-16 can be found too.
        searchable = (await index.diff(base, "--text")).patch.replace(b"\0", b"")
    with reporting_os_errors("write a temporary file"):
        conversions = Conversions(origin.snapshot.store, origin.directories)
        hidden = await conversions.hidden_lines(base, index, paths)
    return paths, Patch(data, searchable, any(is_binary or line in data for line in hidden))


def store_patch(changes: Changes, key: str, patch: Patch, services: Services) -> Changes:
    """Writes a step's patch to the output directory, and returns `changes` with its location.

    It replaces the patch of an earlier round. A patch that shows a secret or hidden content is kept
    only for this run. Raises StepError.
    """
    path = services.logs.directory / patch_name(key)
    with reporting_os_errors(f"write {path}", Code.OUTPUT_ERROR):
        path.unlink(missing_ok=True)
        if not patch.data:
            return changes
        changes = replace(
            changes,
            # The run reads its own copy, since a later job may delete the output directory.
            patch=FileText(services.scratch.write(patch.data), len(patch.data)),
            sha256=hashlib.sha256(patch.data).hexdigest(),
        )
        if patch.shows_hidden or patch.holds_secret(services.secrets):
            sources = ", ".join(sorted(services.secrets.sources_in([patch.searchable])))
            shown = "what a git filter hides" if patch.shows_hidden else f"a secret ({sources})"
            message = (
                f"{key}: its patch shows {shown}. It can be applied in this run, "
                "but is not stored, so resume and `merge` will not have it"
            )
            services.emit(Notice(message, is_warning=True))
            return replace(changes, patch_file=None, path=None)
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            file.write(patch.data)
        return replace(changes, patch_file=patch_name(key), path=os.path.abspath(path))
