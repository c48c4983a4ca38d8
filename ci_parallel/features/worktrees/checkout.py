"""One private checkout, from when it is made until it is removed."""

import asyncio
import glob
import os
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from ci_parallel.core.errors import StepError
from ci_parallel.core.globs import PathPatterns, matches, selecting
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
from ci_parallel.system.workspace import Workspace

# A change to a workflow could hand the repository's secrets to whoever wrote it.
_PROTECTED = ".github"


# The ignored files that `copy` and `link` bring into a worktree.


def paths_matching(source: Path, globs: Sequence[str], reserved: Container[Path]) -> list[str]:
    """Blocks. A directory stands for all within it, unless some of that may be excluded."""
    patterns = PathPatterns(globs)
    found: dict[str, None] = {}
    pending = sorted({glob.base for glob in patterns.globs}, reverse=True)
    while pending:
        name = pending.pop()
        path = source / name
        if patterns.excludes(name) or path in reserved or not os.path.lexists(path):
            continue
        is_directory = _is_directory(path)
        if (
            name
            and patterns.covers(name)
            and not (is_directory and patterns.may_exclude_within(name))
        ):
            found[name] = None
        elif is_directory and any(glob.may_match_within(name) for glob in patterns.globs):
            entries = sorted(set(os.listdir(path)) - {".git"}, reverse=True)
            pending += (os.path.join(name, entry) for entry in entries)
    return list(found)


def absent(name: str, source: Path, target: Path) -> Iterator[str]:
    """What the worktree lacks at or under `name`. It has all the files that git does not ignore."""
    if not os.path.lexists(target / name):
        yield name
    elif _is_directory(source / name) and _is_directory(target / name):
        for entry in sorted((source / name).iterdir()):
            # Git does not ignore an empty directory, so what a job puts there is a change.
            if entry.name != ".git" and not (entry.is_dir() and not any(entry.iterdir())):
                yield from absent(f"{name}/{entry.name}", source, target)


def _is_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


# Which changes a patch may hold.


def why_not_allowed(
    paths: Sequence[str], allow: Sequence[str] | None, deny: Sequence[str], origin: Origin
) -> str | None:
    """`paths` are from the top of the repository, and the globs from the workspace."""

    allowed = [_from_top(glob, origin) for glob in allow or () if glob]
    denied = [_from_top(glob, origin) for glob in deny if glob]

    def why(path: str) -> str | None:
        allowing = selecting(allowed, path)
        if selecting(denied, path):
            return "`deny` forbids changes to"
        if allow is not None and not allowing:
            return "`allow` does not cover"
        if matches(_PROTECTED, path.lower()) and not any(_PROTECTED in one for one in allowing):
            return f"only an `allow` that names {_PROTECTED} permits changes to"
        return None

    refused: dict[str, list[str]] = {}
    for path in paths:
        if reason := why(path):
            refused.setdefault(reason, []).append(origin.from_workspace(path))
    return "; ".join(f"{reason} {listing(names)}" for reason, names in refused.items()) or None


def _from_top(glob: str, origin: Origin) -> str:
    """A file's own name, as an item gives it, is no exclusion even if it starts with `!`."""
    if glob.startswith("!") and not os.path.lexists(origin.root / origin.from_top(glob)):
        return "!" + origin.from_top(glob[1:].lstrip("/"))
    return "./" + origin.from_top(glob.lstrip("/"))


# One private checkout, from when it is made until it is removed.


class GitWorktree:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._services = origin.services
        self._git = origin.snapshot.store.git
        # Under the repository's own name, which some tools take for the project's.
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
        origin, index, base = self._origin, self._checkout.index, self._origin.snapshot.tree
        refusal = await self._checkout.add_changes([*origin.own_paths, *self._brought])
        paths, patch = await diff(index, base, origin)
        changes = Changes(tuple(map(origin.from_workspace, paths)), base)
        if patch.adds_secret(self._services.secrets):
            refusal = "the changes add a secret to the files, so no patch was stored"
            patch = Patch()
        refusal = refusal or why_not_allowed(paths, allow, deny, origin)
        refusal = refusal or (await why_work_is_lost(self._checkout) if paths else None)
        return store_patch(changes, key, patch, self._services), refusal

    async def remove(self) -> None:
        await wait_despite_cancel(asyncio.ensure_future(self._remove()))

    async def _remove(self) -> None:
        await self._git.processes.end_within(str(self._top))
        # A process, since a thread would compete with the event loop for the interpreter.
        with suppress(StepError):
            await self._git.execute(
                ["rm", "-rf", str(self._parent), str(self._checkout.index.path)]
            )
        if self._parent.exists():
            await in_thread(partial(remove_tree, self._parent))

    def _variables(self) -> dict[str, str]:
        environ, top = self._services.environ, self._top
        checkout = Path(environ.get("GITHUB_WORKSPACE") or self._services.workspace).resolve()
        # It stays the top of the checkout, where the workspace is only a directory within that.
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
        source = self._origin.root / self._origin.prefix
        for globs, bring in ((spec.copy, self._copy), (spec.link, self._link)):
            for match in await self._matches(source, globs):
                for name in list(absent(match, source, self.files.root)):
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
            origin.matches[globs] = await in_thread(partial(paths_matching, source, globs, own))
        return origin.matches.get(globs, [])

    async def _link(self, source: Path, target: Path) -> None:
        target.symlink_to(source)

    async def _copy(self, source: Path, target: Path) -> None:
        code, _, said = await self._git.execute(["cp", "-RpH", str(source), str(target)])
        if code:
            raise OSError(said.partition("\n")[0])
