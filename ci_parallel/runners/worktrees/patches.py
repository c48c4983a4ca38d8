"""Patches: made from an index, searched for secrets, and stored in the output directory."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from ci_parallel.core.errors import Code
from ci_parallel.core.events import Notice
from ci_parallel.core.results import Changes
from ci_parallel.core.structs import replace
from ci_parallel.runners.services import Services
from ci_parallel.runners.worktrees.origin import Origin, reporting_os_errors
from ci_parallel.system.files import atomic_write
from ci_parallel.system.logs import patch_name
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.repository.conversions import Conversions
from ci_parallel.system.repository.store import Index
from ci_parallel.system.scratch import FileText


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
