"""What is at a job's outputs before it runs: earlier builds, and perhaps the user's own files."""

import os
from collections.abc import Callable, Mapping, Sequence

from ci_parallel.core.path_patterns import PathPatterns, parents_of
from ci_parallel.core.values import listing
from ci_parallel.system.file_sets.git_status import committed_among, ignored_among
from ci_parallel.system.file_sets.inputs import Digests
from ci_parallel.system.file_sets.outputs import Output, is_right
from ci_parallel.system.file_sets.tree import Found, Tree


class ExistingOutputs:
    """Its methods block, and raise OSError."""

    def __init__(self, tree: Tree, patterns: PathPatterns, found: Sequence[Found]) -> None:
        self.found = found
        self.files = [file for file in found if not file.is_directory]
        self.last_change_ns = max((file.status.st_ctime_ns for file in self.files), default=0)
        self._build_info = _find_build_info(tree, patterns)

    def why_not_replaceable(
        self,
        tree: Tree,
        wanted: Sequence[Output],
        *,
        recorded: Callable[[], Sequence[Output]],
        is_incremental: bool,
        digests: Digests,
        environ: Mapping[str, str],
    ) -> str | None:
        """Why a hit must not turn these into the `wanted`. `recorded` are an earlier entry's."""
        by_path = {output.path: output for output in wanted}
        at_risk = _differing(tree, self.files, by_path, digests)
        if not at_risk:
            return None
        unrestored = [file for file in self._build_info if file.path not in by_path]
        if is_incremental or unrestored:
            # The tool would take the restored files for those that it wrote last, and keep them.
            return "it builds incrementally, and its outputs are from another build"
        at_risk = _differing(tree, at_risk, {output.path: output for output in recorded()}, digests)
        # A file that the entry lacks may well be handwritten, so it is not removed.
        replaced = [file for file in at_risk if file.path in by_path]
        safe = ignored_among(tree, [file.path for file in replaced], environ)
        safe |= committed_among(tree, [file for file in replaced if file.path not in safe], environ)
        lost = [file.path for file in at_risk if file.path not in safe]
        return f"a hit would lose {listing(lost, most=3)}" if lost else None

    def unwritten(self, found: Sequence[Found]) -> list[str]:
        """Of the outputs after a run, those that it has not touched."""
        stamps = {file.path: file.stamp for file in self.files}
        return [file.path for file in found if stamps.get(file.path) == file.stamp]

    def updated_build_info(self, tree: Tree, patterns: PathPatterns) -> list[str]:
        """With one, tsc writes only what has changed, even if its other outputs are gone."""
        stamps = {file.path: file.stamp for file in self._build_info}
        current = _find_build_info(tree, patterns) if stamps else ()
        return [file.path for file in current if stamps.get(file.path, file.stamp) != file.stamp]


def _differing(
    tree: Tree, files: Sequence[Found], outputs: Mapping[str, Output], digests: Digests
) -> list[Found]:
    return [file for file in files if not is_right(tree, file, outputs.get(file.path), digests)]


def _find_build_info(tree: Tree, patterns: PathPatterns) -> list[Found]:
    """By default, tsc keeps its state beside the directory of its outputs."""
    bases = (parents_of(output.base) for output in patterns.globs)
    found = []
    for directory in {parents[-1] if parents else "" for parents in bases}:
        try:
            names = os.listdir(tree.absolute(directory))
        except OSError:
            continue
        for name in [name for name in names if name.endswith(".tsbuildinfo")]:
            path = os.path.join(directory, name)
            found.append(Found(path, os.lstat(tree.absolute(path))))
    return found
