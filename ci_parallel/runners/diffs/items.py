"""The changed files between two commits, each as items or as left out."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise, starmap
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

from msgspec import Struct

from ci_parallel.core.bounds import MAX_DIFF_LINES, MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.globs import selecting
from ci_parallel.core.hunks import parse_hunks
from ci_parallel.core.plan import ItemsOfDiff
from ci_parallel.core.results import LeftOut
from ci_parallel.core.values import Json, listing, to_text
from ci_parallel.runners.diffs.commits import Ancestry, Range, range_of_event
from ci_parallel.runners.diffs.numbering import Patches, patches_of
from ci_parallel.system.git import repository_of
from ci_parallel.system.repository.commands import SUBMODULE_MODE, Git
from ci_parallel.system.repository.store import with_nuls
from ci_parallel.system.tasks import in_thread

_STATUSES = {"A": "added", "D": "deleted", "R": "renamed"}
_OPTIONS = ("-r", "-z", "--raw", "--patch", "--unified=3", "--find-renames", "-l10000")
# Enough for the lines of a file's diff that come before its first hunk.
_HEADER_BYTES = 128 * 1024


class _File(Struct, frozen=True):
    path: str
    old_path: str | None
    status: str
    is_submodule: bool
    is_binary: bool
    # Where its diff is in git's output.
    span: range


async def diff_items(git: Git, workspace: Path, settings: Json) -> ItemsOfDiff:
    """`settings` are the source's, with the template names `github` and `env`. Raises StepError."""
    root = repository_of(workspace, settings["env"])
    if root is None:
        raise StepError(
            Code.ITEMS_ERROR, f"diff needs a git repository, and {workspace} is in none"
        )
    name = to_text(settings["base"]).strip()
    if not name:
        raise StepError(Code.ITEMS_ERROR, "diff: the base is empty; name a branch or a commit")
    wanted = range_of_event(settings["github"]) if name == "true" else Range(name, "HEAD")
    commits = await Ancestry(git, root, may_fetch=settings.get("may_fetch", True)).compared(wanted)

    prefix = "" if workspace == root else f"{workspace.relative_to(root).as_posix()}/"
    # Without a work tree and an index, no `-diff` in .gitattributes can pass text off as binary.
    inside = Path((await git.run(root, "rev-parse", "--absolute-git-dir")).line)
    bare = {"GIT_DIR": inside, "GIT_WORK_TREE": inside, "GIT_INDEX_FILE": inside / "no-such-index"}
    # It goes to a file, since most of a large diff is often excluded, deleted or generated.
    with NamedTemporaryFile(prefix="ci-parallel-") as output:
        options = (*_OPTIONS, f"--relative={prefix}", f"--output={output.name}")
        await git.run(inside, "diff-tree", *options, *commits, env=bare)
        files = await in_thread(
            lambda: [file for file in _files_in(output) if _is_wanted(file.path, settings)]
        )
        generated = await _generated(git, root, [prefix + file.path for file in files])
        own = {path.removeprefix(prefix) for path in generated}
        return await in_thread(partial(_items_of, output, files, own, settings["max_chars"]))


def _offsets_of(marker: bytes, output: IO[bytes]) -> Iterator[int]:
    start = 0
    while chunk := _read(output, range(start, start + MIB + len(marker) - 1)):
        yield from (start + found.start() for found in re.finditer(re.escape(marker), chunk))
        start += MIB


def _read(output: IO[bytes], span: range) -> bytes:
    output.seek(span.start)
    return output.read(len(span))


def _files_in(output: IO[bytes]) -> Iterator[_File]:
    changes = _read(output, range(next(_offsets_of(b"\0\0", output), 0)))
    first = len(changes) + 2
    later = (at + 1 for at in _offsets_of(b"\ndiff --git ", output) if at > first)
    bounds = [first, *later, output.seek(0, os.SEEK_END)]
    fields, sections = iter(os.fsdecode(changes).split("\0")), starmap(range, pairwise(bounds))
    for line in filter(None, fields):
        old_mode, mode, _, _, change = line[1:].split()
        letter = change[0]
        old_path = next(fields) if letter == "R" else None
        span = next(sections)
        if letter == "T":  # shown as a deletion, and then as a new file
            span = next(sections)
        is_submodule = mode == SUBMODULE_MODE or (letter == "D" and old_mode == SUBMODULE_MODE)
        is_binary = b"\nBinary files " in _read(output, span[:_HEADER_BYTES])
        status = _STATUSES.get(letter, "modified")
        yield _File(next(fields), old_path, status, is_submodule, is_binary, span)


def _is_wanted(path: str, settings: Json) -> bool:
    def is_in(globs: Sequence[Json]) -> bool:
        flat = (one for glob in globs for one in (glob if isinstance(glob, list) else [glob]))
        # As in .gitignore, a slash in front stands for the top.
        return bool(selecting([re.sub(r"^(!?)/+", r"\1", to_text(glob)) for glob in flat], path))

    is_included = not settings["include"] or is_in(settings["include"])
    return is_included and not is_in(settings["exclude"])


async def _generated(git: Git, root: Path, paths: list[str]) -> set[str]:
    if not paths:
        return set()
    asked = ("check-attr", "-z", "--stdin", "linguist-generated")
    fields = (await git.run(root, *asked, stdin=with_nuls(paths))).names
    values = zip(fields[::3], fields[2::3], strict=True)
    return {path for path, value in values if value in ("set", "true")}


def _check_size(output: IO[bytes], files: Sequence[_File]) -> None:
    """Raises StepError."""
    if sum(len(file.span) for file in files) > MAX_TEXT_BYTES:
        limit = f"{MAX_TEXT_BYTES // MIB} MiB"
    elif sum(_read(output, file.span).count(b"\n") for file in files) > MAX_DIFF_LINES:
        limit = f"{MAX_DIFF_LINES:,} lines"
    else:
        return
    largest = [file.path for file in sorted(files, key=lambda file: -len(file.span))]
    raise StepError(
        Code.TOO_LARGE,
        f"diff: the changes are past the limit of {limit}; use `exclude` for the largest files: "
        f"{listing(largest[:3])}",
    )


def _items_of(
    output: IO[bytes], files: Sequence[_File], generated: set[str], most: int
) -> ItemsOfDiff:
    _check_size(output, [file for file in files if not _why_left_out(file, generated)])
    items, left_out = [], []
    for file in files:
        reason = _why_left_out(file, generated)
        patches, has_cut_line = ([], False) if reason else _patches_of(output, file, most)
        if has_cut_line:
            left_out.append(LeftOut(file.path, "the end of a line that is longer than max_chars"))
        elif not patches:
            left_out.append(LeftOut(file.path, reason or "no line has changed"))
        described = {"path": file.path, "old_path": file.old_path, "status": file.status}
        items += [{**described, "patch": patch} for patch in patches]
    return ItemsOfDiff(items, left_out)


def _why_left_out(file: _File, generated: set[str]) -> str | None:
    reasons = {
        "submodule": file.is_submodule,
        "deleted": file.status == "deleted",
        "binary": file.is_binary,
        "generated": file.path in generated,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _patches_of(output: IO[bytes], file: _File, most: int) -> Patches:
    diff = _read(output, file.span)
    try:
        text = diff.decode()
    except UnicodeDecodeError:
        text = "\n".join(map(_decoded, diff.split(b"\n")))
    how = f"renamed from {file.old_path}" if file.old_path else file.status
    return patches_of(f"{file.path} ({how})", parse_hunks(text), most)


def _decoded(line: bytes) -> str:
    """One change may well convert a file, so each line has its own encoding."""
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("latin-1")
