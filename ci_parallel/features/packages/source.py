"""Loads `packages`, and makes a loop's items from the workspace's manifests."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ci_parallel.core.errors import Code, StepError, TemplateError, with_hint
from ci_parallel.core.globs import PathPatterns
from ci_parallel.core.values import Json, listing, to_text
from ci_parallel.features.packages.changes import Change, affected_by, is_ignored, read_change
from ci_parallel.features.packages.graph import PackageGraph, reachable
from ci_parallel.features.packages.javascript import read_javascript
from ci_parallel.features.packages.manifests import Package
from ci_parallel.features.packages.others import read_cargo, read_go, read_uv
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.document import Map, resolve_scalar
from ci_parallel.plan.steps import Data, ItemQuery, Items, ItemSource, Reading
from ci_parallel.runners.services import Services
from ci_parallel.system.git.status import NO_FETCH, GitError, fetch_variables, git, repository_of
from ci_parallel.system.tasks import in_thread
from ci_parallel.templates.lookup import View, member
from ci_parallel.templates.template import render, render_list

_READERS: Mapping[tuple[str, ...], Callable[[Path], list[Package] | None]] = {
    ("npm", "pnpm", "yarn", "bun"): read_javascript,
    ("uv",): read_uv,
    ("cargo",): read_cargo,
    ("go",): read_go,
}
_IGNORED = ["**/*.{md,markdown}"]
_NO_WORKSPACE = (
    "it needs `workspaces` in package.json, pnpm-workspace.yaml, [tool.uv.workspace] in "
    "pyproject.toml, [workspace] in Cargo.toml, or a go.mod, in the directory where the run starts"
)


class PackagesSource(ItemSource, frozen=True):
    kind: str | None
    # None for all the packages.
    since: Data
    ignore: Data

    def default_key(self, variable: str) -> str:
        return f"{{{{ {variable}.name }}}}"

    def default_after(self, variable: str) -> str:
        return f"{{{{ {variable}.needs }}}}"

    def is_only_needed(self, value: Json) -> bool:
        return not value["affected"]

    def needed_later(self, values: Sequence[Json]) -> Mapping[int, Sequence[int]]:
        positions = {value["name"]: position for position, value in enumerate(values)}
        return {
            position: [positions[name] for name in value.unordered]
            for position, value in enumerate(values)
        }

    def describe_item(self, value: Json) -> Sequence[str]:
        return value["name"], value["path"], value["reason"] or ""

    @property
    def gives_all(self) -> bool:
        return self.since is None


def build_packages(source: Map, context: BuildContext) -> PackagesSource:
    settings = source["packages"] if isinstance(source["packages"], Map) else Map(source.span)
    if source["packages"] is False:
        hint = "write true, or a mapping such as {since: true}"
        context.diagnostics.add(source.spans["packages"], "'packages' cannot be false", hint)
    since = None
    if "since" in settings:
        flag = resolve_scalar(settings.spans["since"].written or "")
        since = (
            to_text(flag) if isinstance(flag, bool) else context.templates().data(settings, "since")
        )
    ignore = context.templates().listed(settings, "ignore") if "ignore" in settings else _IGNORED
    return PackagesSource(settings.get("kind"), None if since == "false" else since, ignore)


class PackageItem(dict[str, Json], View):
    """An item, whose `files` are listed only if a template asks for them, and are never stored."""

    def __init__(
        self, fields: dict[str, Json], unordered: Sequence[str], files: Callable[[], list[str]]
    ) -> None:
        """`unordered` are the dependencies that a cycle has taken out of its `needs`."""
        super().__init__(fields)
        self.unordered = unordered
        self._files = files

    def _field(self, name: str | int) -> Any:
        return self._files() if name == "files" else member(self._plain(), name)

    def _plain(self) -> Json:
        return dict(self)


class PackageReader:
    def __init__(self, services: Services) -> None:
        self._services = services
        # Two fetches at once would fail on git's lock.
        self._lock = asyncio.Lock()

    def __call__(self, source: PackagesSource, query: ItemQuery) -> Reading:
        base = "false" if source.since is None else to_text(render(source.since, query.names))
        ignore = PathPatterns.as_filter([*map(to_text, render_list(source.ignore, query.names))])
        return asyncio.ensure_future(self._read(source.kind, base.strip(), ignore, query))

    async def _read(
        self, kind: str | None, base: str, ignore: PathPatterns, query: ItemQuery
    ) -> Items:
        graph = await in_thread(partial(read_graph, query.root, kind))
        notes = [
            f"{listing(names)} need one another, so they run in any order" for names in graph.cycles
        ]
        reasons: Mapping[str, str | None] = dict.fromkeys(graph.packages)
        if base != "false":
            try:
                reasons = affected_by(await self._change(base, query), graph, ignore)
            except StepError as error:
                why = str(error).removeprefix("diff: ").replace("`diff: ", "`since: ")
                if query.names["github"].get("actions") != "true":
                    why = why.partition(". Add `GITHUB_TOKEN")[0]
                notes.append(f"all packages are affected, since the base was not found: {why}")
                reasons = dict.fromkeys(graph.packages, "the base was not found")
        files = _Files(graph, ignore, query.root, self._services.environ)
        await in_thread(files.read)
        # A package's tests need its dev dependencies built, even those that it does not wait for.
        wanted = reachable(reasons, graph.edges)
        items = [
            PackageItem(
                {
                    "name": name,
                    "path": package.path,
                    "kind": package.kind,
                    "needs": graph.needs[name],
                    "scripts": list(package.scripts),
                    "affected": name in reasons,
                    "reason": reasons.get(name, "an affected package needs it"),
                },
                graph.unordered(name),
                partial(files.of, name),
            )
            for name, package in graph.packages.items()
            if name in wanted
        ]
        return Items(items, notice="\n".join(notes) or None)

    async def _change(self, base: str, query: ItemQuery) -> Change:
        """Raises StepError."""
        env, services = query.names["env"], self._services
        if not base:
            raise StepError(Code.ITEMS_ERROR, "`since` is empty")
        if (top := repository_of(query.root, env)) is None:
            raise StepError(Code.ITEMS_ERROR, f"{query.root} is in no git repository")
        token = to_text(env.get("GITHUB_TOKEN", ""))
        access = NO_FETCH if query.is_dry_run else fetch_variables(services.environ, token)
        async with self._lock:
            github, may_fetch = query.names["github"], not query.is_dry_run
            return await read_change(
                services.new_git(access), top, query.root, base, github, may_fetch=may_fetch
            )


def read_graph(root: Path, kind: str | None) -> PackageGraph:
    """Blocks. Raises StepError."""
    readers = (read for kinds, read in _READERS.items() if kind in (None, *kinds))
    found = [packages for read in readers if (packages := read(root)) is not None]
    packages = [package for packages in found for package in packages]
    if not found:
        problem = f"there is no {f'{kind} ' if kind else ''}workspace in {root}"
        raise StepError(Code.ITEMS_ERROR, with_hint(problem, _NO_WORKSPACE))
    if not packages:
        raise StepError(Code.ITEMS_ERROR, "the workspace's patterns match no package")
    return PackageGraph(packages)


class _Files:
    """The files that a package's jobs may read, other than through a package that it waits for."""

    _error = ""

    def __init__(
        self, graph: PackageGraph, ignore: PathPatterns, root: Path, environ: Mapping[str, str]
    ) -> None:
        self._graph, self._ignore, self._root, self._environ = graph, ignore, root, environ
        self._listed = b""

    def read(self) -> None:
        """Lists them before any job has made more. Blocks."""
        options = ("-z", "--cached", "--others", "--exclude-standard", "--exclude=node_modules")
        try:
            self._listed = git(self._root, self._environ, "ls-files", *options)
        except GitError as error:
            self._error = str(error)

    def of(self, name: str) -> list[str]:
        if self._error:
            raise TemplateError(f"a package's `files` are those that git lists: {self._error}")
        graph = self._graph
        # No cache key is inherited from a package that this one does not wait for.
        unordered = reachable([*graph.unordered(name), *graph.shared], graph.edges)
        owners = sorted({"", name, *unordered})
        return sorted({path for owner in owners for path in self._by_owner.get(owner, ())})

    @cached_property
    def _by_owner(self) -> dict[str, list[str]]:
        """The files in no package are under an empty name."""
        by_owner: dict[str, list[str]] = {}
        for path in os.fsdecode(self._listed).split("\0")[:-1]:
            file = self._root / path
            # Git also lists deleted files, and submodules that are not checked out.
            if file.is_file() or (file.is_dir() and any(file.iterdir())):
                shared = self._graph.at_root if is_ignored(path, self._ignore) else [""]
                for owner in self._graph.owners_of(path) or shared:
                    by_owner.setdefault(owner, []).append(path)
        return by_owner
