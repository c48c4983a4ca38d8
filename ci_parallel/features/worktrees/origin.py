"""A workspace within its repository, and what the worktrees of a run share."""

import hashlib
import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct, field

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.results import Changes
from ci_parallel.core.structs import replace
from ci_parallel.features.resume.answers import StoredChange
from ci_parallel.runners.services import Services
from ci_parallel.system.files import atomic_write, reason
from ci_parallel.system.git.snapshots import Conversions, Directories, Snapshot
from ci_parallel.system.git.store import Index
from ci_parallel.system.logs import patch_name
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.scratch import FileText


class Applied(Struct, frozen=True):
    """An `apply` of an earlier run, of which something is still in the workspace."""

    change: StoredChange
    # If the workspace is not as that run left it: the paths that differ, and the trees from which
    # the applied steps may have started.
    edited: frozenset[str] = frozenset()
    earlier_trees: Sequence[str] = ()


class Origin(Struct, frozen=True):
    """A snapshot of the repository that a workspace is in."""

    services: Services
    directories: Directories
    snapshot: Snapshot
    # From the top of the repository to the workspace: "." if that is the top.
    prefix: str
    # Our own output, from the top of the repository.
    own_paths: Sequence[str]
    # Latest first.
    applies: Sequence[Applied] = ()
    # What the tree was at earlier points of the runs that led to these very files, latest first.
    earlier_trees: Sequence[str] = ()
    # By the patterns of a `copy` or a `link`: what they match. All the items share one search.
    matches: dict[tuple[str, ...], list[str]] = field(default_factory=dict)
    # The directories from which Python imports the repository's code.
    import_paths: Sequence[str] = ()

    @property
    def root(self) -> Path:
        return self.snapshot.store.root

    def holds(self, applied: Applied, fingerprint: str | None, files: Iterable[str]) -> bool:
        """Whether that applied the step's patch, and nobody has edited its files since."""
        is_untouched = applied.edited.isdisjoint(map(self.from_top, files))
        return fingerprint in applied.change.steps and is_untouched

    def is_applied(self, patch: Changes) -> bool:
        return any(self.holds(applied, patch.fingerprint, patch.files) for applied in self.applies)

    def paths_applied_by(self, applied: Applied, patches: Iterable[Changes]) -> set[str]:
        held = (patch for patch in patches if self.holds(applied, patch.fingerprint, patch.files))
        return {self.from_top(path) for patch in held for path in patch.files}

    async def tree_with(self, entries: Sequence[str], base: str | None = None) -> str:
        """The snapshot's tree, or else `base`, with these entries in place of its own."""
        store, index_path = self.snapshot.store, self.directories.new_path()
        return await store.tree_with(base or self.snapshot.tree, entries, index_path)

    def from_top(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.prefix, path))

    def from_workspace(self, path: str) -> str:
        return posixpath.relpath(f"/{path}", f"/{self.prefix}")


@contextmanager
def reporting_os_errors(action: str, code: Code = Code.GIT_ERROR) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StepError(code, f"cannot {action}: {reason(error)}") from None


# Patches: made from an index, searched for secrets, and stored in the output directory.


class Patch(Struct, frozen=True):
    data: bytes = b""
    # The same with binary files written out, so that a secret in one can be found.
    searchable: bytes = b""
    # It shows content that a filter keeps out of the repository, such as an encrypted file's.
    shows_hidden: bool = False

    @classmethod
    def joined(cls, parts: Sequence["Patch"]) -> "Patch":
        """`git apply` takes them one after the other."""
        return cls(
            b"".join(part.data for part in parts),
            b"".join(part.searchable for part in parts),
            any(part.shows_hidden for part in parts),
        )

    def holds_secret(self, secrets: Secrets) -> bool:
        return any(secrets.find(self.searchable))

    def adds_secret(self, secrets: Secrets) -> bool:
        """A secret that was there before, and is only moved or removed, does not count."""
        if not self.holds_secret(secrets):
            return False
        lines = self.searchable.split(b"\n")

        def found_in(sign: bytes, mode_line: bytes) -> Counter[bytes]:
            content = (line[1:] for line in lines if line.startswith(sign))
            names = (lines[at - 1] for at, line in enumerate(lines) if line.startswith(mode_line))
            text = b"\n".join([*content, *names])
            return Counter(text[start:end] for start, end in secrets.find(text))

        return bool(found_in(b"+", b"new file mode") - found_in(b"-", b"deleted file mode"))


async def diff(index: Index, base: str, origin: Origin) -> tuple[list[str], Patch]:
    """The changed paths, from the top of the repository, and the patch."""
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
    """Replaces an earlier round's patch. Raises StepError."""
    path = services.logs.directory / patch_name(key)
    with reporting_os_errors(f"write {path}", Code.OUTPUT_ERROR):
        path.unlink(missing_ok=True)
        if not patch.data:
            return changes
        changes = replace(
            changes,
            # A copy, since a later job may clean the output directory away.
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
