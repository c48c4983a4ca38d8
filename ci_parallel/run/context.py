"""What a real run and a dry run both start from: the plan, its names, secrets and services."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from pathlib import Path

from ci_parallel.core.errors import StepError, UsageError
from ci_parallel.core.events import Listener, Notice
from ci_parallel.core.files import FILES
from ci_parallel.core.values import Json
from ci_parallel.engine.context import Masking
from ci_parallel.features.preview.dry_run import DryWorkspace
from ci_parallel.features.preview.mock import MockWorkspace
from ci_parallel.features.resume.checkouts import CheckoutWatch
from ci_parallel.features.resume.saved_files import RunWorkspace, SavedFiles
from ci_parallel.features.shards.timings import Timings, read_timings
from ci_parallel.github.commands import github_context, is_withheld_from_jobs
from ci_parallel.run.features import load
from ci_parallel.run.output import NoOutput, RunOutput
from ci_parallel.run.preflight import add_secrets, add_workflow_secrets, key_variables
from ci_parallel.run.request import RunRequest
from ci_parallel.runners.services import BackgroundOutput, Services, SlotNumbers
from ci_parallel.store.directory import save_traceback
from ci_parallel.system.environment import add_env_files
from ci_parallel.system.files import DRAFT_PREFIX
from ci_parallel.system.git.status import NO_FETCH, CommittedText
from ci_parallel.system.http.client import HttpClient
from ci_parallel.system.logs import Logs
from ci_parallel.system.process.manager import Processes
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.scratch import Scratch
from ci_parallel.system.signals import Grace
from ci_parallel.templates.template import render


class RunContext:
    """A loaded plan with its names, secrets, workspace and output.

    Close it only when the run's outcome is not needed any more, since that refers to temporary
    files.
    """

    def __init__(self, request: RunRequest, secrets: Secrets, *, is_dry_run: bool = False) -> None:
        """Loads the plan, and adds its secrets to `secrets`. Writes nothing. Raises UsageError."""
        self.request = request
        self.secrets = secrets
        secrets.committed_among = CommittedText(request.workspace, request.environ).among
        environ = {**request.environ, **NO_FETCH} if is_dry_run else request.environ
        add_workflow_secrets(secrets, environ, request.action_inputs)
        self.masking = Masking(secrets.add_from, secrets.redact, secrets.excerpt)
        self.loaded = load(request)
        self.id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(4).hex()}"
        self.scratch = Scratch()
        self._is_dry_run = is_dry_run
        self._set_up_files()
        self.names: dict[str, Json] = {
            "inputs": self.loaded.inputs,
            "env": dict(request.environ),
            "github": github_context(request.environ),
            "run": {"id": self.id, "shard": request.shard and request.shard._asdict()},
            FILES: self.files,
        }
        names = self.names
        with suppress(StepError):  # `plan_names` reports it
            names = self._names_with(self._plan_env())
        # The variables that hold the runners' keys.
        self.key_names = key_variables(self.loaded.plan, names)
        add_secrets(secrets, self.loaded, self.key_names, request.environ)
        add_env_files(request.workspace, secrets)

    def amend(self, request: RunRequest) -> None:
        """Takes a request for the same plan with other earlier runs. Call it before the run."""
        self.request = request
        self._set_up_files()
        self.names[FILES] = self.files

    def plan_names(self) -> dict[str, Json]:
        """Returns the template names as the plan's first step sees them. Raises UsageError."""
        try:
            env = self._plan_env()
        except StepError as error:
            raise UsageError(f"the plan's env: {error}") from None
        self.secrets.add_from(env)
        return self._names_with(env)

    def close(self) -> None:
        with closing(self.scratch):
            self.output.close()

    def _set_up_files(self) -> None:
        request = self.request
        saved = SavedFiles(request.output_path, request.resumed_runs())
        workspace_type = (
            DryWorkspace if self._is_dry_run else MockWorkspace if request.is_mock else RunWorkspace
        )
        self.files = workspace_type(
            request.workspace, self.scratch, saved, boundary=request.boundary
        )
        output_type = RunOutput if request.keeps_output else NoOutput
        self.output = output_type(request.output_path, self.secrets, self.scratch, saved)

    def _plan_env(self) -> Json:
        return render(dict(self.loaded.plan.env), self.names)

    def _names_with(self, env: Mapping[str, Json]) -> dict[str, Json]:
        return {**self.names, "env": {**self.request.environ, **env}}


@contextmanager
def open_context(request: RunRequest, secrets: Secrets) -> Iterator[RunContext]:
    """Opens and closes a context, and saves the traceback of any exception but UsageError."""
    try:
        with closing(RunContext(request, secrets)) as context:
            yield context
    except UsageError:
        raise
    except Exception as error:
        secrets.add_from(request.environ)  # the plan may not have loaded
        save_traceback(request.output_path, error, secrets)
        raise


def make_services(context: RunContext, logs: Logs, grace: Grace, emit: Listener) -> Services:
    request = context.request

    def is_own_file(path: str) -> bool:
        is_in_output = Path(path).is_relative_to(context.output.path.resolve())
        return is_in_output or path in context.files.saved or DRAFT_PREFIX in path

    return Services(
        workspace=context.files.root,
        environ=request.environ,
        inheritable={
            os.fsencode(name): os.fsencode(value)
            for name, value in request.environ.items()
            if not is_withheld_from_jobs(name)
        },
        key_variables=context.key_names,
        processes=Processes(context.scratch, grace, owns_process=request.owns_process),
        http=HttpClient(request.environ),
        scratch=context.scratch,
        secrets=context.secrets,
        logs=logs,
        grace=grace,
        emit=emit,
        closing=AsyncExitStack(),
        background=BackgroundOutput(),
        is_own_file=is_own_file,
        slots=SlotNumbers(),
        is_shard=request.shard is not None,
        display=request.display,
        has_command_files=request.has_command_files,
    )


def make_checkout_watch(context: RunContext) -> CheckoutWatch:
    request, files = context.request, context.files
    # The plan's file does not count: a job is matched by its own request, so an edit elsewhere in
    # the plan must not keep it from being reused.
    paths = (*request.own_paths(), *filter(None, [request.source.path]))
    own = tuple(f"{(request.workspace / path).resolve()}/" for path in paths)
    return CheckoutWatch(
        files,
        request.environ,
        is_own_file=lambda path: f"{path}/".startswith(own) or DRAFT_PREFIX in path,
        is_left_over=files.is_left_from_earlier_run if files.history else None,
        has_reuse=any(job.reuse for job in context.loaded.plan.jobs()),
    )


def timings_for(request: RunRequest) -> tuple[Timings | None, list[Notice]]:
    """Reads the timings that the request names, and returns them with a notice about them."""
    if request.timings is None:
        return None, []
    is_restored = request.timings in request.restored
    shown_as = "GitHub's cache" if is_restored else str(request.timings)
    timings, notice = read_timings(request.workspace / request.timings, shown_as)
    return timings, [] if is_restored and timings else [notice]
