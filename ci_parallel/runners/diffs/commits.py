"""The two commits to compare, fetched if a shallow checkout lacks them or their history."""

import re
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.values import Json, describe
from ci_parallel.system.git_access import NO_FETCH
from ci_parallel.system.repository.commands import ANY_CODE, Git

# Each is tried until the merge base is sure. Most branches are short, and a whole history is large.
_DEEPER = ("--deepen=50", "--deepen=500", "--unshallow")
_TOKEN_ADVICE = "Add `GITHUB_TOKEN: ${{ github.token }}` to the workflow step's `env:`"
_ADVICE = f"{_TOKEN_ADVICE}, or give actions/checkout `fetch-depth: 0`"


class Range(Struct, frozen=True):
    # None for a first commit, which is compared with nothing.
    base: str | None
    head: str
    # To compare with if `base` is gone, as when a later push was forced.
    other_base: str | None = None
    # What a forced push replaced. Where the head has no commit that `base` lacks, the two are
    # compared directly, since their merge base would hide what the push took back.
    replaced: str | None = None


def range_of_event(github: Json) -> Range:
    """Raises StepError. A pull request ends at its own head, not at GitHub's merge commit."""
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
    def __init__(self, git: Git, root: Path, *, may_fetch: bool) -> None:
        self._may_fetch = may_fetch
        self._git = git
        self._root = root
        # What git said when a fetch last failed.
        self._complaint = ""

    async def compared(self, wanted: Range) -> tuple[str, str]:
        """The ids of a commit or the empty tree, and of the head. Raises StepError."""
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
        if found := await self._commit(commit):
            return found
        raise StepError(
            Code.ITEMS_ERROR,
            f"diff: the push was forced, and the commit that it replaced, {commit}, cannot be "
            f"fetched{self._complaint}. {_TOKEN_ADVICE}, or name a base",
        )

    async def _commit(self, name: str) -> str | None:
        if found := await self._resolve(name):
            return found
        start = re.split(r"[~^]", name)[0]
        if not await self._resolve(start):
            branch = start.removeprefix("origin/")
            ref = f"+refs/heads/{branch}:refs/remotes/{start}" if branch != start else start
            depth = ["--depth=1"] if await self._boundary() else []
            if not await self._fetch(*depth, "origin", "HEAD" if branch == "HEAD" else ref):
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
            found = (await self._git.run(self._root, "merge-base", base, head, accepts=(0, 1))).line
            if found and not await self._may_hide_a_later_one(found, base, head):
                return found
            if option is None or not await self._deepen(option, base, head):
                break
        if await self._boundary():
            raise self._error(
                f"this checkout is too shallow to find where {describe(name)} branched"
            )
        raise StepError(Code.ITEMS_ERROR, f"diff: {describe(name)} shares no history with the head")

    async def _may_hide_a_later_one(self, merge_base: str, base: str, head: str) -> bool:
        """A history that is cut off above the merge base may lead to another, later one."""
        if merge_base in (base, head) or not (boundary := await self._boundary()):
            return False
        above = await self._git.run(self._root, "rev-list", base, head, f"^{merge_base}")
        return not boundary.isdisjoint(above.line.split())

    async def _deepen(self, option: str, *names: str) -> bool:
        """Without the names if the server does not know them, as with a local commit."""
        if not await self._boundary():
            return False
        tips = [tip for name in names if (tip := await self._resolve(name))]
        return await self._fetch(option, "origin", *tips) or await self._fetch(option, "origin")

    async def _resolve(self, name: str) -> str | None:
        options = ("--quiet", "--verify", "--end-of-options", f"{name}^{{commit}}")
        # Left to itself, a partial clone would fetch a missing commit with all of its history.
        found = await self._git.run(
            self._root, "rev-parse", *options, env=NO_FETCH, accepts=ANY_CODE
        )
        return None if found.code else found.line

    async def _boundary(self) -> set[str]:
        """The commits whose parents a shallow checkout lacks."""
        path = (await self._git.run(self._root, "rev-parse", "--git-path", "shallow")).line
        file = self._root / path
        return set(file.read_text().split()) if file.exists() else set()

    async def _fetch(self, *arguments: str) -> bool:
        if not self._may_fetch:
            raise StepError(Code.ITEMS_ERROR, "the diff needs commits that have not been fetched")
        at = arguments.index("origin")
        options = (
            "--quiet",
            "--no-tags",
            "--no-recurse-submodules",
            "--no-auto-gc",
            *arguments[:at],
        )
        try:
            await self._git.run(self._root, "fetch", *options, "--", *arguments[at:])
        except StepError as error:
            self._complaint = f" ({error})"
            return False
        return True

    def _error(self, problem: str) -> StepError:
        return StepError(Code.ITEMS_ERROR, f"diff: {problem}{self._complaint}. {_ADVICE}")
