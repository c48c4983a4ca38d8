"""Changes in a checkout that would destroy files once applied, which the job did not mean."""

import os
from contextlib import suppress

from ci_parallel.core.hints import with_hint
from ci_parallel.core.values import listing
from ci_parallel.system.repository.snapshots import Checkout
from ci_parallel.system.repository.store import REMOVED, path_of


async def why_work_is_lost(checkout: Checkout) -> str | None:
    """The checkout's index must be up to date. Raises StepError."""
    snapshot = checkout.snapshot
    tree = (await checkout.index.run("write-tree")).line
    changed = await snapshot.store.changed_entries(snapshot.tree, tree)
    if dropped := await _dropped_with_head(checkout, changed):
        message = (
            f"the job moved HEAD, which took away the uncommitted changes to {listing(dropped)}"
        )
        return with_hint(message, "in a worktree they are the last commit; commit them first")
    if deleted := {path_of(entry) for entry in changed if entry.startswith(REMOVED)}:
        before = await snapshot.store.changed_entries(tree, snapshot.tree)
        paths = {entry.split()[1]: path_of(entry) for entry in before if path_of(entry) in deleted}
        kept = {entry.split()[1] for entry in changed}
        if move := await _ignored_copy(
            checkout, {blob: paths[blob] for blob in paths.keys() - kept}
        ):
            message = "{} was moved to {}, which git ignores, so the patch would only delete it"
            return with_hint(message.format(*move), "move it in a step with no worktree")
    return None


async def _dropped_with_head(checkout: Checkout, changed: list[str]) -> list[str]:
    """The files with uncommitted changes that are again as in the user's commit."""
    snapshot = checkout.snapshot
    with suppress(OSError):
        if (checkout.directory / ".git/HEAD").read_text().strip() == snapshot.commit:
            return []
    if snapshot.head is None or snapshot.head == snapshot.commit:
        return []
    committed = set(await snapshot.store.changed_entries(snapshot.view, snapshot.head))
    return [path_of(entry) for entry in changed if entry in committed]


async def _ignored_copy(checkout: Checkout, paths: dict[str, str]) -> tuple[str, str] | None:
    """`paths` are deleted files by their blobs. Gives one, with an ignored file just like it."""
    if not paths:
        return None
    index, blobs = checkout.index, "\n".join([*paths, ""])
    listed = await index.run("cat-file", "--batch-check=%(objectsize)", stdin=blobs)
    sizes = set(map(int, listed.line.split())) - {0}
    for name in (await index.run("ls-files", "-z", "-o", "-i", "--exclude-standard")).names:
        file = checkout.directory / name
        if file.is_file() and not file.is_symlink() and os.path.getsize(file) in sizes:
            blob = (await index.run("hash-object", "--", name)).line
            if blob in paths:
                return paths[blob], name
    return None
