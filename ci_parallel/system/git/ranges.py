"""Finds the commits that a change lies between, and fetches what a shallow checkout lacks."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.values import Json, describe
from ci_parallel.system.git.commands import ANY_CODE, Git
from ci_parallel.system.git.status import NO_FETCH

# These options of `git fetch` are tried in turn until the merge base is certain. Most branches are
# short, and a whole history is large.
_DEEPER = ("--deepen=50", "--deepen=500", "--unshallow")
_TOKEN_ADVICE = "Add `GITHUB_TOKEN: ${{ github.token }}` to the workflow step's `env:`"
_ADVICE = f"{_TOKEN_ADVICE}, or give actions/checkout `fetch-depth: 0`"


class Range(Struct, frozen=True):
    """The names of the commits to compare."""

    # This is None for a first commit, which is compared with the empty tree.
    base: str | None
    head: str
    # For a push to another branch, the default one. It takes the place of `base` if that is gone,
    # as when a later push was forced.
    trunk: str | None = None
    # The commit that a forced push replaced. If the head has no commit that `base` lacks, it is
    # compared directly with this one, since the merge base would hide what the push took back.
    replaced: str | None = None


class Commits(NamedTuple):
    # Where the head branched off, which may be the empty tree.
    start: str
    head: str
    # What the change is to be added to. Its attributes count, since the change cannot write them.
    base: str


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

    async def compared(self, wanted: Range) -> Commits:
        """Raises StepError."""
        head = await self._commit(wanted.head)
        if head and wanted.base is None:
            empty = (await self._git.run(self._root, "hash-object", "-ttree", "/dev/null")).line
            return Commits(empty, head, empty)
        if head and wanted.base:
            base = await self._commit(wanted.base)
            base = base or (wanted.trunk and await self._commit(wanted.trunk))
            if base:
                start = await self._merge_base(wanted.base, base, head)
                if start == head and wanted.replaced:
                    start = base = await self._replaced(wanted.replaced)
                return Commits(start, head, base)
        missing = describe(wanted.base if head else wanted.head)
        raise self._error(f"there is no commit {missing}")

    async def fetch(self, commit: str) -> None:
        """Fetches a commit that a shard has compared, if it is missing. Raises StepError."""
        options = ("cat-file", "-e", commit)
        is_here = await self._git.run(self._root, *options, env=NO_FETCH, accepts=ANY_CODE)
        if is_here.code and not await self._commit(commit):
            raise self._error(f"there is no commit {commit}")

    async def is_checked_out(self, head: str, github: Json) -> bool:
        """Whether the checkout has the change, which under `pull_request_target` it does not."""
        request = github["event"].get("pull_request") if isinstance(github["event"], dict) else None
        # A merged pull request may have been squashed.
        if not isinstance(request, dict) or request.get("merged"):
            return True
        # A shallow checkout hides a commit's parents from all commands but this one.
        own = await self._git.run(self._root, "cat-file", "commit", "HEAD", accepts=ANY_CODE)
        if f"\nparent {head}\n" in own.line.partition("\n\n")[0]:
            return True
        arguments = ("merge-base", "--is-ancestor", head, "HEAD")
        return not (await self._git.run(self._root, *arguments, accepts=ANY_CODE)).code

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
