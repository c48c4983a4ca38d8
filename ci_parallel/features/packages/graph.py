"""How packages depend on one another, in what order they run, and which a change reaches."""

import posixpath
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.globs import parents_of
from ci_parallel.features.packages.manifests import Package


class PackageGraph:
    """Packages are known by name."""

    def __init__(self, packages: Iterable[Package]) -> None:
        """Raises StepError if two have the same name."""
        self.packages: dict[str, Package] = {}
        # Two kinds of package may share a directory.
        self._by_path: dict[str, list[str]] = {}
        for package in sorted(packages, key=lambda package: package.path):
            if (other := self.packages.setdefault(package.name, package)) is not package:
                fix = (
                    "rename one"
                    if other.kind == package.kind
                    else "choose one `kind` for each loop"
                )
                message = f"{other.path} and {package.path} are both named '{package.name}'; {fix}"
                raise StepError(Code.ITEMS_ERROR, message)
            self._by_path.setdefault(package.path, []).append(package.name)
        # Every dependency of each package, and whether it is only a weak one.
        self.edges = {name: self._edges_of(package) for name, package in self.packages.items()}
        # Each cycle of ordinary dependencies that had to be broken.
        self.cycles: list[list[str]] = []
        # The dependencies that each package waits for.
        self.needs = self._without_cycles()

    @cached_property
    def shared(self) -> list[str]:
        return [name for name, package in self.packages.items() if package.is_shared]

    def unordered(self, name: str) -> list[str]:
        """The dependencies that a cycle has taken out of the package's `needs`."""
        return sorted(self.edges[name].keys() - set(self.needs[name]))

    def owners_of(self, path: str) -> Sequence[str]:
        """The deepest packages that hold the path, other than one at the root."""
        places = (path, *reversed(parents_of(path)))
        return next(filter(None, map(self._by_path.get, places)), ())

    @property
    def at_root(self) -> Sequence[str]:
        return self._by_path.get(".", ())

    def with_dependents(self, reasons: Mapping[str, str]) -> dict[str, str]:
        """Adds each package that depends on one of these by any edge, with the reason."""
        dependents = _reversed(self.edges)
        reached, pending = dict(reasons), deque(reasons)
        while pending:
            name = pending.popleft()
            for dependent in dependents[name]:
                if dependent not in reached:
                    reached[dependent] = f"it depends on {name}"
                    pending.append(dependent)
        return reached

    def _edges_of(self, package: Package) -> dict[str, bool]:
        edges: dict[str, bool] = {}
        for path, is_weak in package.edges:
            for name in self._by_path.get(posixpath.normpath(path), ()):
                if name != package.name and self.packages[name].kind == package.kind:
                    edges[name] = is_weak and edges.get(name, True)
        return edges

    def _without_cycles(self) -> dict[str, list[str]]:
        component = _components(self.edges)
        needs = {
            name: sorted(
                other
                for other, is_weak in edges.items()
                if not (is_weak and component[other] == component[name])
            )
            for name, edges in self.edges.items()
        }
        component = _components(needs)
        members: dict[str, list[str]] = {}
        for name in needs:
            members.setdefault(component[name], []).append(name)
        self.cycles = [names for names in members.values() if len(names) > 1]
        return {
            name: [other for other in others if component[other] != component[name]]
            for name, others in needs.items()
        }


def reachable(names: Iterable[str], edges: Mapping[str, Iterable[str]]) -> set[str]:
    """The names, and all that they lead to."""
    found = set(names)
    pending = list(found)
    while pending:
        new = set(edges[pending.pop()]) - found
        found |= new
        pending += new
    return found


def _reversed(edges: Mapping[str, Iterable[str]]) -> dict[str, list[str]]:
    sources: dict[str, list[str]] = {name: [] for name in edges}
    for name, others in edges.items():
        for other in others:
            sources[other].append(name)
    return sources


def _components(edges: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """Maps each name to one that stands for all the names that are in a cycle with it.

    This is Kosaraju's algorithm, without recursion, since a chain may be thousands long.
    """
    finished: list[str] = []
    seen: set[str] = set()
    stack = [("", iter(edges))]
    while stack:
        following = next((name for name in stack[-1][1] if name not in seen), None)
        if following is None:
            finished.append(stack.pop()[0])
        else:
            seen.add(following)
            stack.append((following, iter(edges[following])))
    sources = _reversed(edges)
    component: dict[str, str] = {}
    for leader in reversed(finished[:-1]):
        pending = [leader]
        while pending:
            if (name := pending.pop()) not in component:
                component[name] = leader
                pending += sources[name]
    return component
