"""`for_each: {diff: …}`: turns the changes between two commits into a loop's items.

It finds the commits, has git write their diff to a file, and packs each changed file's hunks into
items that fit `max_chars`. A file with nothing to review is reported as left out.
"""

import asyncio
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise, starmap
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, NamedTuple

from msgspec import Struct

from ci_parallel.core.attempts import LeftOut
from ci_parallel.core.bounds import MAX_DIFF_LINES, MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import Code, NotKnownError, StepError
from ci_parallel.core.globs import PathPatterns
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, describe, listing, to_text
from ci_parallel.plan.steps import Data, ItemQuery, Items, ItemSource, Reading
from ci_parallel.runners.services import Services
from ci_parallel.system.git.commands import ANY_CODE, SUBMODULE_MODE, Git
from ci_parallel.system.git.status import NO_FETCH, fetch_variables, repository_of
from ci_parallel.system.git.store import with_nuls
from ci_parallel.system.tasks import in_thread
from ci_parallel.templates.template import render

# These options of `git fetch` are tried in turn until the merge base is certain. Most branches are
# short, and a whole history is large.
_DEEPER = ("--deepen=50", "--deepen=500", "--unshallow")
_TOKEN_ADVICE = "Add `GITHUB_TOKEN: ${{ github.token }}` to the workflow step's `env:`"
_ADVICE = f"{_TOKEN_ADVICE}, or give actions/checkout `fetch-depth: 0`"

_HUNK_HEADER = re.compile(r"@@ -\d+(?:,\d+)? \+(\d+)")

# An unchanged line only shows where a change is, so a very long one can be cut.
_LONGEST_CONTEXT = 500
_CONTINUED = "@@ (continued)\n"

_STATUSES = {"A": "added", "D": "deleted", "R": "renamed"}
_OPTIONS = ("-r", "-z", "--raw", "--patch", "--unified=3", "--find-renames", "-l10000")
# This is enough for the lines of a file's diff that come before its first hunk.
_HEADER_BYTES = 128 * 1024


class DiffSource(ItemSource, frozen=True):
    base: Data
    include: Data
    exclude: Data
    max_chars: int

    def default_name(self, variable: str) -> str:
        return f"{{{{ {variable}.path }}}}"

    @property
    def leaves_out_files(self) -> bool:
        return True

    @property
    def description(self) -> str:
        return "the items of a diff"


class DiffReader:
    """Reads the diffs of a run, one at a time."""

    def __init__(self, services: Services) -> None:
        self._services = services
        # Two fetches at once would fail on git's lock.
        self._lock = asyncio.Lock()

    def __call__(self, source: DiffSource, query: ItemQuery) -> Reading:
        base, include, exclude = render([source.base, source.include, source.exclude], query.names)
        filled = DiffSource(base, include, exclude, source.max_chars)
        return asyncio.ensure_future(self._read(filled, query))

    async def _read(self, source: DiffSource, query: ItemQuery) -> Items:
        token = to_text(query.names["env"].get("GITHUB_TOKEN", ""))
        access = NO_FETCH if query.is_dry_run else fetch_variables(self._services.environ, token)
        try:
            async with self._lock:
                items = await _diff_items(self._services.new_git(access), source, query)
        except StepError as error:
            if query.is_dry_run:  # the real run may fetch what is missing
                raise NotKnownError(str(error)) from None
            raise
        # The patches are committed, and so public, even if they are not in the checked-out commit.
        for item in items.values:
            self._services.secrets.add_samples(item["patch"])
        return items


async def _diff_items(git: Git, source: DiffSource, query: ItemQuery) -> Items:
    """Reads the items of a source whose templates have been filled in. Raises StepError."""
    workspace = query.root
    root = repository_of(workspace, query.names["env"])
    if root is None:
        raise StepError(
            Code.ITEMS_ERROR, f"diff needs a git repository, and {workspace} is in none"
        )
    name = to_text(source.base).strip()
    if not name:
        raise StepError(Code.ITEMS_ERROR, "diff: the base is empty; name a branch or a commit")
    wanted = range_of_event(query.names["github"]) if name == "true" else Range(name, "HEAD")
    commits = await Ancestry(git, root, may_fetch=not query.is_dry_run).compared(wanted)

    prefix = "" if workspace == root else f"{workspace.relative_to(root).as_posix()}/"
    # Without a work tree and an index, no `-diff` in .gitattributes can pass text off as binary.
    git_dir = Path((await git.run(root, "rev-parse", "--absolute-git-dir")).line)
    bare = {
        "GIT_DIR": git_dir,
        "GIT_WORK_TREE": git_dir,
        "GIT_INDEX_FILE": git_dir / "no-such-index",
    }
    # The diff goes to a file, since most of a large diff is often excluded, deleted or generated.
    with NamedTemporaryFile(prefix="ci-parallel-") as output:
        options = (*_OPTIONS, f"--relative={prefix}", f"--output={output.name}")
        await git.run(git_dir, "diff-tree", *options, *commits, env=bare)
        files = await in_thread(partial(_selected_files, output, source))
        generated = await _generated(git, root, [prefix + file.path for file in files])
        generated = {path.removeprefix(prefix) for path in generated}
        return await in_thread(partial(_items_of, output, files, generated, source.max_chars))


class Range(Struct, frozen=True):
    """The names of the commits to compare."""

    # This is None for a first commit, which is compared with the empty tree.
    base: str | None
    head: str
    # This takes the place of `base` if that is gone, as when a later push was forced.
    other_base: str | None = None
    # The commit that a forced push replaced. If the head has no commit that `base` lacks, it is
    # compared directly with this one, since the merge base would hide what the push took back.
    replaced: str | None = None


def range_of_event(github: Json) -> Range:
    """Returns the range that `diff: true` stands for. Raises StepError.

    A pull request ends at its own head, not at GitHub's merge commit.
    """
    event = github["event"] if isinstance(github["event"], dict) else {}
    try:
        if request := event.get("pull_request"):
            return Range(request["base"]["sha"], request["head"]["sha"])
        if group := event.get("merge_group"):
            return Range(group["base_sha"], group["head_sha"])
        if "before" in event:
            return _range_of_push(event)
    except (LookupError, TypeError):
        pass
    if github.get("actions") != "true":
        return Range("origin/HEAD", "HEAD")
    raise StepError(
        Code.ITEMS_ERROR,
        f"`diff: true` needs a push or a pull request, and this is {github.get('event_name')}; "
        "name a base, as in `diff: origin/main`",
    )


def _range_of_push(event: Json) -> Range:
    before, after = event["before"], event["after"]
    if not after.strip("0"):  # it deletes a branch
        return Range("HEAD", "HEAD")
    default = event.get("repository", {}).get("default_branch")
    trunk = f"origin/{default}" if default and event["ref"] != f"refs/heads/{default}" else None
    if not before.strip("0"):  # it creates a branch
        return Range(trunk, after)
    if event.get("forced"):
        return Range(trunk or after, after, replaced=before)
    return Range(before, after, trunk)


class Ancestry:
    """Finds the two commits to compare, and fetches what a shallow checkout lacks for that."""

    def __init__(self, git: Git, root: Path, *, may_fetch: bool) -> None:
        self._may_fetch = may_fetch
        self._git = git
        self._root = root
        # What git said when a fetch last failed.
        self._fetch_error = ""

    async def compared(self, wanted: Range) -> tuple[str, str]:
        """Returns the ids of the start, which may be the empty tree, and of the head.

        Raises StepError.
        """
        head = await self._commit(wanted.head)
        if head and wanted.base is None:
            return (
                await self._git.run(self._root, "hash-object", "-ttree", "/dev/null")
            ).line, head
        if head and wanted.base:
            base = await self._commit(wanted.base)
            base = base or (wanted.other_base and await self._commit(wanted.other_base))
            if base:
                start = await self._merge_base(wanted.base, base, head)
                if start == head and wanted.replaced:
                    start = await self._replaced(wanted.replaced)
                return start, head
        missing = describe(wanted.base if head else wanted.head)
        raise self._error(f"there is no commit {missing}")

    async def _replaced(self, commit: str) -> str:
        if resolved := await self._commit(commit):
            return resolved
        raise StepError(
            Code.ITEMS_ERROR,
            f"diff: the push was forced, and the commit that it replaced, {commit}, cannot be "
            f"fetched{self._fetch_error}. {_TOKEN_ADVICE}, or name a base",
        )

    async def _commit(self, name: str) -> str | None:
        """Returns the id of the commit, which is fetched if it is missing."""
        if commit := await self._resolve(name):
            return commit
        start = re.split(r"[~^]", name)[0]
        if not await self._resolve(start):
            branch = start.removeprefix("origin/")
            ref = f"+refs/heads/{branch}:refs/remotes/{start}" if branch != start else start
            depth = ["--depth=1"] if await self._boundary() else []
            if not await self._fetch(depth, "HEAD" if branch == "HEAD" else ref):
                return None
            name = (await self._resolve("FETCH_HEAD") or "") + name.removeprefix(start)
        for option in _DEEPER:  # for a name such as HEAD~3
            if await self._resolve(name) or not await self._deepen(
                option, re.split(r"[~^]", name)[0]
            ):
                break
        return await self._resolve(name)

    async def _merge_base(self, name: str, base: str, head: str) -> str:
        for option in (*_DEEPER, None):
            commit = (
                await self._git.run(self._root, "merge-base", base, head, accepts=(0, 1))
            ).line
            if commit and not await self._may_hide_a_later_one(commit, base, head):
                return commit
            if option is None or not await self._deepen(option, base, head):
                break
        if await self._boundary():
            raise self._error(
                f"this checkout is too shallow to find where {describe(name)} branched"
            )
        raise StepError(Code.ITEMS_ERROR, f"diff: {describe(name)} shares no history with the head")

    async def _may_hide_a_later_one(self, merge_base: str, base: str, head: str) -> bool:
        """Whether the history is cut off above the merge base, and so may hide a later one."""
        if merge_base in (base, head) or not (boundary := await self._boundary()):
            return False
        above = await self._git.run(self._root, "rev-list", base, head, f"^{merge_base}")
        return not boundary.isdisjoint(above.line.split())

    async def _deepen(self, option: str, *names: str) -> bool:
        """Fetches more history, and returns whether that worked.

        If the server does not know the names, as with a local commit, it tries without them.
        """
        if not await self._boundary():
            return False
        tips = [tip for name in names if (tip := await self._resolve(name))]
        return await self._fetch([option], *tips) or await self._fetch([option])

    async def _resolve(self, name: str) -> str | None:
        options = ("--quiet", "--verify", "--end-of-options", f"{name}^{{commit}}")
        # Left to itself, a partial clone would fetch a missing commit with all of its history.
        reply = await self._git.run(
            self._root, "rev-parse", *options, env=NO_FETCH, accepts=ANY_CODE
        )
        return None if reply.code else reply.line

    async def _boundary(self) -> set[str]:
        """Returns the commits whose parents a shallow checkout lacks."""
        path = (await self._git.run(self._root, "rev-parse", "--git-path", "shallow")).line
        file = self._root / path
        return set(file.read_text().split()) if file.exists() else set()

    async def _fetch(self, depth: Sequence[str], *refs: str) -> bool:
        if not self._may_fetch:
            raise StepError(Code.ITEMS_ERROR, "the diff needs commits that have not been fetched")
        options = ("--quiet", "--no-tags", "--no-recurse-submodules", "--no-auto-gc", *depth)
        try:
            await self._git.run(self._root, "fetch", *options, "--", "origin", *refs)
        except StepError as error:
            self._fetch_error = f" ({error})"
            return False
        return True

    def _error(self, problem: str) -> StepError:
        return StepError(Code.ITEMS_ERROR, f"diff: {problem}{self._fetch_error}. {_ADVICE}")


class Line(Struct, frozen=True):
    # `+`, `-` or a space.
    sign: str
    text: str
    # The line's number in the new file, or None if the line was removed.
    number: int | None


class Hunk(Struct, frozen=True):
    header: str
    lines: list[Line]


def parse_hunks(diff: str) -> list[Hunk]:
    """Reads the hunks of one file's unified diff."""
    hunks: list[Hunk] = []
    number = 0
    # `splitlines` would also split at characters that git does not count as line breaks.
    for row in diff.removesuffix("\n").split("\n"):
        if header := _HUNK_HEADER.match(row):
            hunks.append(Hunk(row, []))
            number = int(header[1])
        elif hunks and row.startswith("-"):
            hunks[-1].lines.append(Line("-", row[1:], None))
        elif hunks and not row.startswith("\\"):
            hunks[-1].lines.append(Line(row[:1] or " ", row[1:], number))
            number += 1
    return hunks


class Patches(NamedTuple):
    """One file's diff as the texts of its items. Each line shows its number in the new file."""

    texts: list[str]
    # Whether a changed line was too long for an item of its own, so that only its start is shown.
    has_cut_line: bool


def _packed(title: str, hunks: list[Hunk], most: int) -> Patches:
    """Packs the hunks into texts of up to `most` characters, splitting only those too long."""
    title = title[-most // 2 :]
    room = most - len(title) - 1
    patches: list[str] = []
    for piece in (piece for hunk in hunks for piece in _pieces_of(hunk, room)):
        if patches and len(patches[-1]) + len(piece) <= most:
            patches[-1] += piece
        else:
            patches.append(f"{title}\n{piece}")
    changed = (line for hunk in hunks for line in hunk.lines if line.sign != " ")
    return Patches(patches, not all(_fits(_row_of(line), room) for line in changed))


def _pieces_of(hunk: Hunk, room: int) -> Iterator[str]:
    rows = [f"{hunk.header[:200]}\n"]
    size, has_change = len(rows[0]), False
    longest = min(_LONGEST_CONTEXT, room // 2)
    for line in hunk.lines:
        row = _row_of(line)
        if len(line.text) > longest and (line.sign == " " or not _fits(row, room)):
            row = _row_of(replace(line, text=f"{line.text[:longest]}…"))
        if size + len(row) > room:
            if has_change:
                yield "".join(rows)
            rows, size, has_change = [_CONTINUED], len(_CONTINUED), False
        rows.append(row)
        size, has_change = size + len(row), has_change or line.sign != " "
    if has_change:
        yield "".join(rows)


def _fits(row: str, room: int) -> bool:
    return len(_CONTINUED) + len(row) <= room


def _row_of(line: Line) -> str:
    return f"{line.number or '':>5} {line.sign}{line.text}\n"


class _ChangedFile(Struct, frozen=True):
    path: str
    old_path: str | None
    status: str
    is_submodule: bool
    is_binary: bool
    # The byte offsets of the file's diff in git's output.
    span: range


def _offsets_of(marker: bytes, output: IO[bytes]) -> Iterator[int]:
    """Searches the file in chunks, which overlap so that a marker at an edge is found once."""
    start = 0
    while chunk := _read(output, range(start, start + MIB + len(marker) - 1)):
        yield from (start + match.start() for match in re.finditer(re.escape(marker), chunk))
        start += MIB


def _read(output: IO[bytes], span: range) -> bytes:
    output.seek(span.start)
    return output.read(len(span))


def _files_in(output: IO[bytes]) -> Iterator[_ChangedFile]:
    """Reads the output of `git diff-tree`: a list of the changed files, and then their diffs."""
    changes = _read(output, range(next(_offsets_of(b"\0\0", output), 0)))
    first = len(changes) + 2
    later = (offset + 1 for offset in _offsets_of(b"\ndiff --git ", output) if offset > first)
    bounds = [first, *later, output.seek(0, os.SEEK_END)]
    fields, sections = iter(os.fsdecode(changes).split("\0")), starmap(range, pairwise(bounds))
    for line in filter(None, fields):
        old_mode, mode, _, _, change = line[1:].split()
        letter = change[0]
        old_path = next(fields) if letter == "R" else None
        span = next(sections)
        if letter == "T":  # a change of type has two diffs: a deletion, and the new file
            span = next(sections)
        is_submodule = mode == SUBMODULE_MODE or (letter == "D" and old_mode == SUBMODULE_MODE)
        is_binary = b"\nBinary files " in _read(output, span[:_HEADER_BYTES])
        status = _STATUSES.get(letter, "modified")
        yield _ChangedFile(next(fields), old_path, status, is_submodule, is_binary, span)


def _selected_files(output: IO[bytes], source: DiffSource) -> list[_ChangedFile]:
    included, excluded = _as_filter(source.include or ["."]), _as_filter(source.exclude)
    files = _files_in(output)
    return [file for file in files if included.covers(file.path) and not excluded.covers(file.path)]


def _as_filter(entries: Sequence[Json]) -> PathPatterns:
    """Each entry is a glob or a list of globs. As in .gitignore, a leading slash means the top."""
    globs = (glob for entry in entries for glob in (entry if isinstance(entry, list) else [entry]))
    return PathPatterns.as_filter([re.sub(r"^(!?)/+", r"\1", to_text(glob)) for glob in globs])


async def _generated(git: Git, root: Path, paths: list[str]) -> set[str]:
    if not paths:
        return set()
    arguments = ("check-attr", "-z", "--stdin", "linguist-generated")
    fields = (await git.run(root, *arguments, stdin=with_nuls(paths))).names
    values = zip(fields[::3], fields[2::3], strict=True)
    return {path for path, value in values if value in ("set", "true")}


def _check_size(output: IO[bytes], files: Sequence[_ChangedFile]) -> None:
    """Raises StepError if the files' diffs have too many bytes or lines."""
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
    output: IO[bytes], files: Sequence[_ChangedFile], generated: set[str], max_chars: int
) -> Items:
    _check_size(output, [file for file in files if not _why_left_out(file, generated)])
    items, left_out = [], []
    for file in files:
        reason = _why_left_out(file, generated)
        patches, has_cut_line = ([], False) if reason else _patches_of(output, file, max_chars)
        if has_cut_line:
            left_out.append(LeftOut(file.path, "the end of a line that is longer than max_chars"))
        elif not patches:
            left_out.append(LeftOut(file.path, reason or "no line has changed"))
        described = {"path": file.path, "old_path": file.old_path, "status": file.status}
        items += [{**described, "patch": patch} for patch in patches]
    return Items(items, left_out=tuple(left_out))


def _why_left_out(file: _ChangedFile, generated: set[str]) -> str | None:
    reasons = {
        "submodule": file.is_submodule,
        "deleted": file.status == "deleted",
        "binary": file.is_binary,
        "generated": file.path in generated,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _patches_of(output: IO[bytes], file: _ChangedFile, max_chars: int) -> Patches:
    # Git ends lines at the byte 0x0A, which replacing other bytes never adds or removes.
    text = _read(output, file.span).decode(errors="replace")
    how = f"renamed from {file.old_path}" if file.old_path else file.status
    return _packed(f"{file.path} ({how})", parse_hunks(text), max_chars)
