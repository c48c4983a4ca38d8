"""A job's private checkout: making it, collecting the changes in it, and removing it."""

import asyncio
import glob
import os
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from ci_parallel.core.errors import StepError
from ci_parallel.core.globs import PathPatterns
from ci_parallel.core.results import Changes
from ci_parallel.core.values import listing
from ci_parallel.features.worktrees.origin import (
    Origin,
    Patch,
    diff,
    reporting_os_errors,
    store_patch,
)
from ci_parallel.plan.steps import WorktreeSpec
from ci_parallel.system.environment import add_env_file
from ci_parallel.system.git.merging import why_work_is_lost
from ci_parallel.system.git.snapshots import Checkout, remove_tree
from ci_parallel.system.tasks import in_thread, wait_despite_cancel
from ci_parallel.system.tree import Tree, TreeEntry
from ci_parallel.system.workspace import Workspace

# A change to a workflow could hand the repository's secrets to whoever wrote it.
_PROTECTED = ".github"


class GitWorktree:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._services = origin.services
        self._git = origin.snapshot.store.git
        # The checkout has the repository's name, since some tools name the project after it.
        self._parent = origin.directories.new_path()
        self._top = top = self._parent / (origin.root.name or "repository")
        self._checkout = Checkout(origin.snapshot, top, origin.directories)
        self._brought: list[str] = []
        self.files = Workspace(top / origin.prefix, self._services.scratch, boundary=top)
        self.env = self._variables()

    @classmethod
    async def create(cls, origin: Origin, spec: WorktreeSpec) -> "GitWorktree":
        worktree = cls(origin)
        try:
            with reporting_os_errors("make the worktree"):
                await worktree._checkout.fill()
                worktree.files.root.mkdir(parents=True, exist_ok=True)
                await worktree._bring(spec)
        except BaseException:
            await worktree.remove()
            raise
        return worktree

    async def collect(
        self, key: str, allow: Sequence[str] | None, deny: Sequence[str]
    ) -> tuple[Changes, str | None]:
        """Stores the changes as a patch. Also returns why they may not be applied, if so."""
        origin, index, base = self._origin, self._checkout.index, self._origin.snapshot.tree
        refusal = await self._checkout.add_changes([*origin.own_paths, *self._brought])
        paths, patch = await diff(index, base, origin)
        changes = Changes(tuple(map(origin.from_workspace, paths)), base)
        if patch.adds_secret(self._services.secrets):
            refusal = "the changes add a secret to the files, so no patch was stored"
            patch = Patch()
        refusal = refusal or _why_not_allowed(paths, allow, deny, origin)
        refusal = refusal or (await why_work_is_lost(self._checkout) if paths else None)
        return store_patch(changes, key, patch, self._services), refusal

    async def remove(self) -> None:
        await wait_despite_cancel(asyncio.ensure_future(self._remove()))

    async def _remove(self) -> None:
        await self._git.processes.end_within(str(self._top))
        # `rm` does the work, since a thread would compete with the event loop for the GIL.
        with suppress(StepError):
            await self._git.execute(
                ["rm", "-rf", str(self._parent), str(self._checkout.index.path)]
            )
        if self._parent.exists():
            await in_thread(partial(remove_tree, self._parent))

    def _variables(self) -> dict[str, str]:
        """Returns the variables that point a job at the worktree and away from the original."""
        environ, top = self._services.environ, self._top
        checkout = Path(environ.get("GITHUB_WORKSPACE") or self._services.workspace).resolve()
        # If the workspace is a subdirectory of GITHUB_WORKSPACE, the variable still names the top.
        is_above = self._services.workspace != checkout and self._services.workspace.is_relative_to(
            checkout
        )
        locations = {
            "GIT_DIR": top / ".git",
            "GIT_COMMON_DIR": top / ".git",
            "GIT_WORK_TREE": top,
            "GIT_INDEX_FILE": top / ".git" / "index",
        }
        imported = [str(top / path) for path in self._origin.import_paths]
        inherited = filter(None, [environ.get("PYTHONPATH")])
        return {
            **({"PYTHONPATH": os.pathsep.join([*imported, *inherited])} if imported else {}),
            "GITHUB_WORKSPACE": str(top if is_above else self.files.root),
            "PWD": str(self.files.root),
            # Git sets these for its hooks, and they would lead a job back to the user's repository.
            **{name: str(path) for name, path in locations.items() if name in environ},
        }

    async def _bring(self, spec: WorktreeSpec) -> None:
        """Copies or links the git-ignored files that `copy` and `link` name into the worktree."""
        source = self._origin.root / self._origin.prefix
        for globs, bring in ((spec.copy, self._copy), (spec.link, self._link)):
            for match in await self._matches(source, globs):
                for name in list(_missing_paths(match, source, self.files.root)):
                    target = self.files.root / name
                    target.parent.mkdir(parents=True, exist_ok=True)
                    self._brought.append(self._origin.from_top(name))
                    add_env_file(str(source / name), self._services.secrets)
                    await bring(source / name, target)
        if self._brought:
            # `node_modules/` in a .gitignore does not match a link, which a job might then commit.
            with (self._top / ".git/info/exclude").open("ab") as file:
                file.writelines(os.fsencode(f"\n/{glob.escape(path)}") for path in self._brought)

    async def _matches(self, source: Path, globs: tuple[str, ...]) -> list[str]:
        origin = self._origin
        if globs and globs not in origin.matches:
            own = {origin.root / path for path in origin.own_paths}
            origin.matches[globs] = await in_thread(partial(_paths_to_bring, source, globs, own))
        return origin.matches.get(globs, [])

    async def _link(self, source: Path, target: Path) -> None:
        target.symlink_to(source)

    async def _copy(self, source: Path, target: Path) -> None:
        code, _, stderr = await self._git.execute(["cp", "-RpH", str(source), str(target)])
        if code:
            raise OSError(stderr.partition("\n")[0])


def _paths_to_bring(source: Path, globs: Sequence[str], reserved: Container[Path]) -> list[str]:
    """Finds the matches of `copy` or `link`. Blocks, and raises OSError.

    A directory is brought as a whole, unless something in it may be excluded.
    """
    patterns = PathPatterns(globs)

    def is_brought_whole(entry: TreeEntry) -> bool:
        is_partial = entry.is_directory and patterns.may_exclude_within(entry.path)
        return entry.path != "" and patterns.covers(entry.path) and not is_partial

    entries = Tree(source, own_paths=(), check_stop=lambda: None).find(
        patterns,
        follows_links=False,
        may_enter=lambda entry: not (source / entry.path in reserved or is_brought_whole(entry)),
        choose=lambda directory, names: [name for name in names if name != ".git"],
    )
    paths = (entry.path for entry in entries if is_brought_whole(entry))
    return [path for path in paths if source / path not in reserved]


def _missing_paths(name: str, source: Path, target: Path) -> Iterator[str]:
    """Yields what the worktree lacks at or under `name`, which is what git ignores there."""
    if not os.path.lexists(target / name):
        yield name
    elif _is_directory(source / name) and _is_directory(target / name):
        for entry in sorted((source / name).iterdir()):
            # An empty directory is missing without being ignored. It is not brought, so that
            # what a job puts there counts as a change.
            if entry.name != ".git" and not (entry.is_dir() and not any(entry.iterdir())):
                yield from _missing_paths(f"{name}/{entry.name}", source, target)


def _is_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _why_not_allowed(
    paths: Sequence[str], allow: Sequence[str] | None, deny: Sequence[str], origin: Origin
) -> str | None:
    """Says which of the changed paths `allow` and `deny` rule out. Raises StepError.

    The paths are relative to the top of the repository, and the globs to the workspace.
    """
    if not paths:
        return None
    allow_globs = [_from_top(text, origin) for text in allow or () if text]
    allowed = PathPatterns.as_filter(allow_globs)
    denied = PathPatterns.as_filter([_from_top(text, origin) for text in deny if text])
    allowed_by_name = PathPatterns.as_filter(
        [text for text in allow_globs if _PROTECTED in text and not text.startswith("!")]
    )

    def reason_against(path: str) -> str | None:
        if denied.covers(path):
            return "`deny` forbids changes to"
        if allow is not None and not allowed.covers(path):
            return "`allow` does not cover"
        if path.partition("/")[0].lower() == _PROTECTED and not allowed_by_name.covers(path):
            return f"only an `allow` that names {_PROTECTED} permits changes to"
        return None

    rejected: dict[str, list[str]] = {}
    for path in paths:
        if reason := reason_against(path):
            rejected.setdefault(reason, []).append(origin.from_workspace(path))
    return "; ".join(f"{reason} {listing(names)}" for reason, names in rejected.items()) or None


def _from_top(pattern: str, origin: Origin) -> str:
    """Makes a pattern relative to the top of the repository.

    A leading `!` does not exclude if a file has that very name, since a loop's item may be one.
    """
    if pattern.startswith("!") and not os.path.lexists(origin.root / origin.from_top(pattern)):
        return "!" + origin.from_top(pattern[1:].lstrip("/"))
    return "./" + origin.from_top(pattern.lstrip("/"))
