"""The changed files between two commits, each as items or as left out."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.globs import selecting
from ci_parallel.core.hunks import parse_hunks
from ci_parallel.core.plan import ItemsOfDiff
from ci_parallel.core.regexes import lazy_regex
from ci_parallel.core.results import LeftOut
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.diffs.commits import Ancestry, Range, range_of_event
from ci_parallel.runners.diffs.numbering import Patches, patches_of
from ci_parallel.system.git import repository_of
from ci_parallel.system.repository.commands import SUBMODULE_MODE, Git
from ci_parallel.system.repository.store import with_nuls
from ci_parallel.system.tasks import in_thread

_STATUSES = {"A": "added", "D": "deleted", "R": "renamed"}
_OPTIONS = ("-r", "-z", "--raw", "--patch", "--unified=3", "--find-renames", "-l10000")
_SECTION = lazy_regex(rb"^(?=diff --git )", re.MULTILINE)


class _File(Struct, frozen=True):
    path: str
    old_path: str | None
    status: str
    is_submodule: bool
    diff: bytes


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
    arguments = ("diff-tree", *_OPTIONS, f"--relative={prefix}", *commits)
    output = await git.run(inside, *arguments, env=bare)
    files = [one for one in _files_in(output.stdout) if _is_wanted(one.path, settings)]
    generated = await _generated(git, root, [prefix + one.path for one in files])
    own = {path.removeprefix(prefix) for path in generated}
    return await in_thread(partial(_items_of, files, own, settings["max_chars"]))


def _files_in(output: bytes) -> Iterator[_File]:
    listing, _, patch = output.partition(b"\0\0")
    fields, sections = iter(os.fsdecode(listing).split("\0")), iter(_SECTION.split(patch)[1:])
    for line in filter(None, fields):
        old_mode, mode, _, _, change = line[1:].split()
        letter = change[0]
        old_path = next(fields) if letter == "R" else None
        diff = next(sections)
        if letter == "T":  # shown as a deletion, and then as a new file
            diff = next(sections)
        is_submodule = mode == SUBMODULE_MODE or (letter == "D" and old_mode == SUBMODULE_MODE)
        yield _File(next(fields), old_path, _STATUSES.get(letter, "modified"), is_submodule, diff)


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


def _items_of(files: Sequence[_File], generated: set[str], most: int) -> ItemsOfDiff:
    items, left_out = [], []
    for file in files:
        reason = _why_left_out(file, generated)
        patches, has_cut_line = ([], False) if reason else _patches_of(file, most)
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
        "binary": b"\nBinary files " in file.diff,
        "generated": file.path in generated,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _patches_of(file: _File, most: int) -> Patches:
    try:
        text = file.diff.decode()
    except UnicodeDecodeError:
        text = "\n".join(map(_decoded, file.diff.split(b"\n")))
    how = f"renamed from {file.old_path}" if file.old_path else file.status
    return patches_of(f"{file.path} ({how})", parse_hunks(text), most)


def _decoded(line: bytes) -> str:
    """One change may well convert a file, so each line has its own encoding."""
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("latin-1")
