"""`for_each: {diff: …}`: turns the changes between two commits into a loop's items.

It finds the commits, has git write their diff to a file, and packs each changed file's hunks into
items that fit `max_chars`. A file with nothing to review is reported as left out.
"""

import asyncio
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise, starmap
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any

from msgspec import Struct

from ci_parallel.core.attempts import LeftOut
from ci_parallel.core.bounds import MAX_DIFF_LINES, MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import Code, NotKnownError, StepError, TemplateError
from ci_parallel.core.files import UnreadablePath
from ci_parallel.core.globs import PathPatterns
from ci_parallel.core.results import GroupDetails, Kind
from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_utf8
from ci_parallel.core.values import Json, listing, to_text
from ci_parallel.features.review.binaries import has_source_name, is_media, text_in
from ci_parallel.features.review.lines import AS_PLAIN_TEXT
from ci_parallel.features.review.patches import numbered, packed, parse_hunks, with_old_numbers
from ci_parallel.plan.steps import (
    Data,
    ItemQuery,
    Items,
    ItemSource,
    JobSpec,
    Reading,
    Step,
    SubPlan,
)
from ci_parallel.plan.variables import expressions_in
from ci_parallel.runners.services import Services
from ci_parallel.system.git.commands import SUBMODULE_MODE, GitOutput
from ci_parallel.system.git.ranges import Ancestry, Commits, Range, range_of_event
from ci_parallel.system.git.status import NO_FETCH, GitError, fetch_variables, repository_of
from ci_parallel.system.git.status import git as blocking_git
from ci_parallel.system.git.store import with_nuls
from ci_parallel.system.tasks import in_thread
from ci_parallel.templates.lookup import View, member
from ci_parallel.templates.template import render

# Why a file that nobody can review is left out. It fails `fail_on`.
UNREADABLE = "it should be text, and is not; exclude it, or mark it `binary` in .gitattributes"
_NOT_CHECKED_OUT = "the checkout does not have the change; write `item.content` for the new file"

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


class DiffItem(dict[str, Json], View):
    """An item, whose `content` is read only if a template asks for it, and is never stored."""

    def __init__(
        self, fields: dict[str, Json], content: Callable[[], str], *, is_checked_out: bool
    ) -> None:
        super().__init__(fields)
        self._content = content
        self._is_checked_out = is_checked_out

    def _field(self, name: str | int) -> Any:
        if name == "content":
            return self._content()
        if name == "path" and not self._is_checked_out:
            return UnreadablePath.of(self["path"], _NOT_CHECKED_OUT)
        return member(self._plain(), name)

    def _plain(self) -> Json:
        return dict(self)


class _ChangedFile(Struct, frozen=True):
    path: str
    old_path: str | None
    status: str
    # The ids of the old and the new blob, each None if there is no such file.
    blobs: tuple[str | None, str | None]
    is_submodule: bool
    is_binary: bool
    # The byte offsets of the file's diff in the output file.
    span: range
    why_left_out: str | None = None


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
        try:
            async with self._lock:
                items = await _Diff(self._services, source, query).items()
        except StepError as error:
            if query.is_dry_run:  # the real run may fetch what is missing
                raise NotKnownError(str(error)) from None
            raise
        # The patches are committed, and so public, even if they are not in the checked-out commit.
        for item in items.values:
            self._services.secrets.add_samples(item["patch"])
        return items


class _Diff:
    """One reading of a source whose templates have been filled in. All of it raises StepError."""

    def __init__(self, services: Services, source: DiffSource, query: ItemQuery) -> None:
        self._services, self._source, self._query = services, source, query
        token = to_text(query.names["env"].get("GITHUB_TOKEN", ""))
        access = NO_FETCH if query.is_dry_run else fetch_variables(services.environ, token)
        self._git = services.new_git(access)
        root = repository_of(query.root, query.names["env"])
        if root is None:
            message = f"diff needs a git repository, and {query.root} is in none"
            raise StepError(Code.ITEMS_ERROR, message)
        self._root = root
        self._prefix = "" if query.root == root else f"{query.root.relative_to(root).as_posix()}/"

    async def items(self) -> Items:
        name, github = to_text(self._source.base).strip(), self._query.names["github"]
        if not name:
            raise StepError(Code.ITEMS_ERROR, "diff: the base is empty; name a branch or a commit")
        ancestry = Ancestry(self._git, self._root, may_fetch=not self._query.is_dry_run)
        wanted = range_of_event(github) if name == "true" else Range(name, "HEAD")
        commits = await ancestry.compared(wanted)
        is_checked_out = await ancestry.is_checked_out(commits.head, github)
        # The diff goes to a file, since most of a large diff is often excluded or generated.
        with NamedTemporaryFile(prefix="ci-parallel-") as output:
            options = (*_OPTIONS, f"--relative={self._prefix}", f"--output={output.name}")
            await self._run_bare("diff-tree", *options, commits.start, commits.head)
            files = await in_thread(partial(_selected_files, output, self._source))
            attributes = await self._attributes_of(files, commits)
            files = [await self._judged(file, attributes, output) for file in files]
            values, left_out = await in_thread(
                partial(self._items_of, output, files, is_checked_out)
            )
        details = GroupDetails(left_out=tuple(left_out), commits=(commits.start, commits.head))
        return Items(values, details=details)

    async def _run_bare(
        self, *arguments: str, index: str = "no-such-index", stdin: str | None = None
    ) -> GitOutput:
        """Runs git without the checkout, whose .gitattributes the change may have written."""
        git_dir = Path((await self._git.run(self._root, "rev-parse", "--absolute-git-dir")).line)
        env = {"GIT_DIR": git_dir, "GIT_WORK_TREE": git_dir, "GIT_INDEX_FILE": git_dir / index}
        return await self._git.run(git_dir, *arguments, env=env, stdin=stdin)

    async def _attributes_of(
        self, files: Sequence[_ChangedFile], commits: Commits
    ) -> set[tuple[str, str]]:
        """Returns each path with each of the attributes that the base sets for it."""
        if not files:
            return set()
        index, paths = self._services.scratch.new_path(), [self._prefix + f.path for f in files]
        await self._run_bare("read-tree", "--no-sparse-checkout", commits.base, index=index)
        arguments = ("check-attr", "--cached", "-z", "--stdin", "linguist-generated", "binary")
        fields = (await self._run_bare(*arguments, index=index, stdin=with_nuls(paths))).names
        rows = zip(fields[::3], fields[1::3], fields[2::3], strict=True)
        return {
            (path.removeprefix(self._prefix), name)
            for path, name, value in rows
            if value in ("set", "true")
        }

    async def _judged(
        self, file: _ChangedFile, attributes: set[tuple[str, str]], output: IO[bytes]
    ) -> _ChangedFile:
        is_declared_binary = is_media(file.path) or (file.path, "binary") in attributes
        reasons = {
            "submodule": file.is_submodule,
            "deleted": file.status == "deleted" and not _reviews_patches(self._query.each),
            "binary": file.is_binary and is_declared_binary,
            "generated": (file.path, "linguist-generated") in attributes,
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            return replace(file, why_left_out=reason)
        return await self._as_text(file, output) if file.is_binary else file

    async def _as_text(self, file: _ChangedFile, output: IO[bytes]) -> _ChangedFile:
        """Adds the diff of a file that git calls binary to the output, if it is text after all."""
        old_data, new_data = [await self._blob(blob) for blob in file.blobs]
        old, new = await in_thread(lambda: (text_in(old_data), text_in(new_data)))
        if new is None:
            is_code = old or new_data.startswith(b"#!") or has_source_name(file.path)
            return replace(file, why_left_out=UNREADABLE if is_code else "binary")
        if old is None and not new:
            return replace(file, why_left_out="binary")
        paths = [self._services.scratch.write(to_utf8(text or "")) for text in (old, new)]
        arguments = ("diff", "--no-index", "--unified=3", *AS_PLAIN_TEXT, *paths)
        diff = (await self._git.run(self._root, *arguments, accepts=(0, 1))).stdout
        start = output.seek(0, os.SEEK_END)
        return replace(file, span=range(start, start + output.write(diff)))

    async def _blob(self, blob: str | None) -> bytes:
        """A blob that is too large to review is given as one that is not text."""
        if blob is None:
            return b""
        if int((await self._git.run(self._root, "cat-file", "-s", blob)).line) > MAX_TEXT_BYTES:
            return b"\0"
        return (await self._git.run(self._root, "cat-file", "blob", blob)).stdout

    def _items_of(
        self, output: IO[bytes], files: Sequence[_ChangedFile], is_checked_out: bool
    ) -> tuple[list[Json], list[LeftOut]]:
        _check_size(output, [file for file in files if not file.why_left_out])
        items: list[Json] = []
        left_out = []
        for file in files:
            patches = [] if file.why_left_out else _patches_of(output, file, self._source.max_chars)
            if not patches:
                left_out.append(LeftOut(file.path, file.why_left_out or "no line has changed"))
            described = {"path": file.path, "old_path": file.old_path, "status": file.status}
            content = partial(self._content_of, file.blobs[1])
            items += (
                DiffItem({**described, "patch": patch}, content, is_checked_out=is_checked_out)
                for patch in patches
            )
        return items, left_out

    def _content_of(self, blob: str | None) -> str:
        """Blocks. The diff has already fetched the blob."""
        environ = {**self._services.environ, **NO_FETCH}
        try:
            data = blocking_git(self._root, environ, "cat-file", "blob", blob) if blob else b""
        except GitError as error:
            raise TemplateError(f"cannot read the file: {error}") from None
        if len(data) > MAX_TEXT_BYTES:
            raise TemplateError(f"the file is past the limit of {MAX_TEXT_BYTES // MIB} MiB")
        text = text_in(data) or data.decode(errors="replace")
        self._services.secrets.add_samples(text)
        return numbered(text)


def reads_patch(step: Step) -> bool:
    """Whether the step's own templates show it an item's text, and not only the file's name."""
    own = step.body.inputs if isinstance(step.body, SubPlan) else None
    own = step.body.details if isinstance(step.body, JobSpec) else own
    return any(
        re.search(r"\b(patch|content)\b", expression.source)
        # This is a whole item, or a batch of them.
        or (any(len(path) == 1 for path in expression.paths) and "path" not in expression.source)
        for expression in expressions_in([own, step.env])
    )


def _reviews_patches(each: Step | None) -> bool:
    """A loop that only hands paths to commands can do nothing with a file that is gone."""
    return each is None or any(
        step.kind is Kind.PROMPT or reads_patch(step) for step in each.walk()
    )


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
        old_mode, mode, old, new, change = line[1:].split()
        letter = change[0]
        old_path = next(fields) if letter == "R" else None
        span = next(sections)
        if letter == "T":  # a change of type has two diffs: a deletion, and the new file
            span = next(sections)
        is_submodule = mode == SUBMODULE_MODE or (letter == "D" and old_mode == SUBMODULE_MODE)
        is_binary = b"\nBinary files " in _read(output, span[:_HEADER_BYTES])
        status = _STATUSES.get(letter, "modified")
        blobs = (None if letter in "AT" else old, None if letter == "D" else new)
        yield _ChangedFile(next(fields), old_path, status, blobs, is_submodule, is_binary, span)


def _selected_files(output: IO[bytes], source: DiffSource) -> list[_ChangedFile]:
    included, excluded = _as_filter(source.include or ["."]), _as_filter(source.exclude)
    files = _files_in(output)
    return [file for file in files if included.covers(file.path) and not excluded.covers(file.path)]


def _as_filter(entries: Sequence[Json]) -> PathPatterns:
    """Each entry is a glob or a list of globs. As in .gitignore, a leading slash means the top."""
    globs = (glob for entry in entries for glob in (entry if isinstance(entry, list) else [entry]))
    return PathPatterns.as_filter([re.sub(r"^(!?)/+", r"\1", to_text(glob)) for glob in globs])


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


def _patches_of(output: IO[bytes], file: _ChangedFile, max_chars: int) -> list[str]:
    # Git ends lines at the byte 0x0A, which replacing other bytes never adds or removes.
    hunks = parse_hunks(_read(output, file.span).decode(errors="replace"))
    if file.status == "deleted":
        hunks = list(map(with_old_numbers, hunks))
    how = f"renamed from {file.old_path}" if file.old_path else file.status
    return packed(f"{file.path} ({how})", hunks, max_chars)
