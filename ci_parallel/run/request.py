"""What a caller asks for: a plan, its options, and where to run it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.bounds import DEFAULT_CACHE_BYTES, DEFAULT_CACHE_DIR, DEFAULT_OUTPUT_DIR
from ci_parallel.core.results import Display
from ci_parallel.features.shards.division import Shard
from ci_parallel.loader.load import PlanText
from ci_parallel.loader.settings import Options
from ci_parallel.plan.jobs import Exposure
from ci_parallel.plan.steps import NOTHING
from ci_parallel.store.directory import CACHE_FORMAT, OWN_NAMES, runs_in
from ci_parallel.system.signals import STOP_DEADLINE_SECONDS


class RunRequest(Struct, frozen=True):
    """Everything that the CLI, the action or the API decides about one run."""

    source: PlanText
    options: Options
    workspace: Path
    environ: Mapping[str, str]
    # The action's inputs as the workflow gave them, with any secrets that it pasted in.
    action_inputs: Mapping[str, str] = NOTHING
    output_dir: Path = Path(DEFAULT_OUTPUT_DIR)
    resume: Path | None = None
    # Whether `resume` is this step's previous attempt in a workflow run. The items of a `shard`
    # loop are then reused too.
    is_rerun: bool = False
    # A directory of later runs to resume from, beside `resume`. The action downloads them.
    also_resumed: Path | None = None
    # The paths in this request that the action has made itself, and has already reported.
    restored: Sequence[Path] = ()
    # The names of the steps and items to run, or else whether to run what failed the last time.
    only: Sequence[str] = ()
    only_failed: bool = False
    shard: Shard | None = None
    # The directories of the shards to merge.
    merge: Sequence[Path] = ()
    timings: Path | None = None
    cache_dir: Path = Path(DEFAULT_CACHE_DIR)
    cache_bytes: int = DEFAULT_CACHE_BYTES
    uses_cache: bool = True
    exposure: Exposure | None = None
    is_mock: bool = False
    # How the output of a job is shown, unless the job sets that itself.
    display: Display = Display.AT_END
    # The seconds from a signal to our exit.
    stop_deadline: float = STOP_DEADLINE_SECONDS
    # Whether there is an output directory. `each` and `all` have none unless they are given one.
    keeps_output: bool = True
    # Whether jobs get command files such as $GITHUB_OUTPUT. False for `each` and `all`.
    has_command_files: bool = True
    is_container_action: bool = False
    # The top of the checkout, if the workspace is a directory within it.
    boundary: Path | None = None
    # False if ci-parallel is used as a library, in another program's process.
    owns_process: bool = True

    @property
    def is_partial(self) -> bool:
        return bool(self.only or self.only_failed)

    @property
    def output_path(self) -> Path:
        return self.workspace / self.output_dir

    @property
    def cache_path(self) -> Path:
        return self.workspace / self.cache_dir

    def resumed_runs(self) -> list[Path]:
        directories = filter(None, (self.resume, self.also_resumed))
        return [run for path in directories for run in runs_in(self.workspace / path)]

    def own_paths(self) -> Iterator[Path]:
        """Yields the paths that ci-parallel itself writes, which belong in no worktree or patch."""
        directories = (self.output_dir, Path(DEFAULT_OUTPUT_DIR), self.resume, *self.merge)
        for directory in (self.workspace / path for path in directories if path):
            if self.workspace.resolve().is_relative_to(directory.resolve()):
                yield from (directory / name for name in OWN_NAMES)
            else:
                yield directory
        holds_workspace = self.workspace.resolve().is_relative_to(self.cache_path.resolve())
        yield self.cache_path / CACHE_FORMAT if holds_workspace else self.cache_path
