"""The entry point of both actions: runs what the `INPUT_*` variables ask for, and uploads it."""

import asyncio
import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ci_parallel.cli.foreground import OpenRun, run_in_foreground
from ci_parallel.core.bounds import (
    DEFAULT_CACHE_BYTES,
    DEFAULT_CACHE_DIR,
    DEFAULT_OUTPUT_DIR,
    PROGRESS_STYLES,
)
from ci_parallel.core.errors import UsageError
from ci_parallel.core.results import Display
from ci_parallel.core.text import printable, to_utf8
from ci_parallel.core.units import parse_size
from ci_parallel.features.shards.division import Shard, parse_shard
from ci_parallel.github.artifacts import ArtifactService
from ci_parallel.github.commands import (
    ACTION_INPUTS,
    command,
    escape_commands,
    relative_to_workspace,
)
from ci_parallel.github.inputs import ActionInputs
from ci_parallel.github.service import ServiceError
from ci_parallel.report.timeline.rendering import timeline_page
from ci_parallel.run.request import RunRequest
from ci_parallel.run.state import StateOptions, StepState
from ci_parallel.store.directory import (
    TIMELINE,
    supersede,
)
from ci_parallel.system.files import atomic_write, reason
from ci_parallel.system.http.client import HttpClient
from ci_parallel.system.signals import Interruption
from ci_parallel.system.tasks import in_thread

# File times are coarser than the clock.
_CLOCK_SLACK_SECONDS = 0.05
# After a signal, the timeline page is given up if it would leave the upload less than this.
_UPLOAD_SECONDS = 2.0
# Saving is given up in time for its threads to stop, and for its files to be removed.
_TIDYING_SECONDS = 1.0
_OUT_OF_TIME = "the step was cancelled, and time ran out"


def run_action(*, on_host: bool) -> int:
    """Returns the exit code. Raises UsageError."""
    began = time.time() - _CLOCK_SLACK_SECONDS
    inputs = ActionInputs(dict(os.environ))
    checkout = Path(os.environ.get("GITHUB_WORKSPACE") or ".").resolve()
    workspace = _enter(checkout / inputs.text("working-directory"))
    if inputs.text("output-dir"):
        supersede(workspace / inputs.text("output-dir"), spare_shards=bool(inputs.paths("merge")))
    shard = parse_shard(inputs.text("shard")) if inputs.text("shard") else None
    options = StateOptions(
        downloads_shards=inputs.is_true("merge"),
        keeps_answers=inputs.is_true("resume"),
        uses_cache_service=inputs.flag("keep-state", default=True),
        keeps_task_cache=not inputs.text("cache-dir"),
        uploads=inputs.flag("upload-artifact", default=True),
        own_artifact_name=inputs.artifact_name,
    )
    surroundings = _Surroundings(options, inputs.retention_days)
    progress = inputs.choice("progress", PROGRESS_STYLES)
    size = inputs.text("cache-size")
    request = RunRequest(
        source=inputs.plan(workspace),
        options=inputs.options,
        workspace=workspace,
        environ={key: value for key, value in os.environ.items() if not key.startswith("INPUT_")},
        action_inputs={name: inputs.text(name) for name in ACTION_INPUTS},
        output_dir=Path(inputs.text("output-dir") or _new_output_dir(shard)),
        resume=Path(inputs.paths("resume")) if inputs.paths("resume") else None,
        only=inputs.lines("only"),
        shard=shard,
        merge=inputs.merge_directories(workspace),
        timings=Path(inputs.text("timings")) if inputs.text("timings") else None,
        # actions/cache, which may keep this directory, takes `~` too.
        cache_dir=Path(os.path.expanduser(inputs.text("cache-dir") or DEFAULT_CACHE_DIR)),
        cache_bytes=parse_size(size, "the input `cache-size`") if size else DEFAULT_CACHE_BYTES,
        uses_cache=not inputs.flag("no-cache", default=False),
        is_mock=inputs.flag("mock", default=False),
        display=Display.LIVE if progress == "live" else Display.AT_END,
        is_container_action=not on_host,
        boundary=checkout if workspace.is_relative_to(checkout) else None,
    )

    try:
        return run_in_foreground(request, progress, surroundings)
    finally:
        if not on_host:
            restore_ownership(checkout, [request.output_path, request.cache_path], since=began)


class _Surroundings:
    """Restores the step's state before the run. Afterwards, uploads the results and saves it."""

    artifact_name = ""
    _state: StepState

    def __init__(self, options: StateOptions, retention_days: int | None) -> None:
        self._options = options
        self._retention_days = retention_days
        self._client = HttpClient(os.environ)

    async def before(self, run: OpenRun) -> bool:
        context = run.context
        self._state = StepState(context, self._options, self._client, partial(_say, run))
        self.artifact_name = self._state.artifact_name if self._options.uploads else ""
        restoring = asyncio.ensure_future(self._state.restore())
        await _until_deadline(restoring, run.interruption, leaving=math.inf)
        if not restoring.cancelled():
            context.amend(restoring.result())
            return True
        _say(run, "nothing more was restored: the step was cancelled")
        # A merge without its shards would be a run of the whole plan.
        return not self._options.downloads_shards

    async def after(self, run: OpenRun) -> None:
        await _write_timeline(run)
        if run.context.output.may_hold_secrets:
            message = "the artifact was not uploaded: a write error kept a secret from being masked"
            if self._options.uploads:
                run.writer.line(command("warning", message))
            if self._state.has_anything_to_save:
                _say(run, "nothing was saved: a write error kept a secret from being masked")
            return
        if self._options.uploads:
            await self._upload(run)
        if self._state.has_anything_to_save:
            await self._save(run)

    async def close(self) -> None:
        await self._client.close()

    async def _upload(self, run: OpenRun) -> None:
        context, name = run.context, self.artifact_name
        environ, output = context.request.environ, context.output
        try:
            members = self._state.artifact_members()
            uploading = asyncio.ensure_future(
                ArtifactService(environ, self._client).upload(
                    name, output.path, output.files(), self._retention_days, members
                )
            )
            await _until_deadline(uploading, run.interruption)
            uploading.result()
        except (ServiceError, asyncio.CancelledError) as error:
            message = (
                f"the artifact was not uploaded: {str(error) or _OUT_OF_TIME}. The files are in "
                f"{relative_to_workspace(output.path, environ)}; upload that directory in a later "
                "step, and set `upload-artifact: false`"
            )
            run.writer.line(command("warning", context.secrets.redact(message)))
        else:
            run.writer.line(f"{'artifact':<9} {name}")

    async def _save(self, run: OpenRun) -> None:
        saving = asyncio.ensure_future(self._state.save())
        await _until_deadline(saving, run.interruption, leaving=_TIDYING_SECONDS)
        if saving.cancelled():
            _say(run, f"nothing more was saved: {_OUT_OF_TIME}")
        else:
            saving.result()


def _say(run: OpenRun, message: str) -> None:
    """The message may quote a service or the name of an artifact."""
    text = escape_commands(printable(run.context.secrets.redact(message)))
    run.writer.line(f"{'state':<9} {text}")


def _new_output_dir(shard: Shard | None) -> str:
    """A job may use the action several times, and a self-hosted runner keeps its workspace."""
    suffix = f"-shard-{shard.number}" if shard else ""
    return f"{DEFAULT_OUTPUT_DIR}/ci-parallel-{os.urandom(4).hex()}{suffix}"


def _enter(directory: Path) -> Path:
    try:
        os.chdir(directory)
    except OSError as error:
        raise UsageError(
            f"the input `working-directory`: cannot enter {directory}: {reason(error)}"
        ) from None
    return Path.cwd()


async def _write_timeline(run: OpenRun) -> None:
    context = run.context
    page = in_thread(
        partial(timeline_page, context.output.path, context.secrets, context.output.path)
    )
    await _until_deadline(page, run.interruption, leaving=_UPLOAD_SECONDS)
    if not page.cancelled():
        with suppress(OSError, UsageError), atomic_write(context.output.path / TIMELINE) as file:
            file.write(to_utf8(page.result()))


async def _until_deadline(
    work: asyncio.Future[Any], interruption: Interruption, *, leaving: float = 0
) -> None:
    """Waits for the work, but cancels it when a signal leaves no more than `leaving` seconds."""
    while not work.done() and (interruption.time_left is None or interruption.time_left > leaving):
        await asyncio.wait([work], timeout=0.05)
    work.cancel()
    await asyncio.wait([work])


def restore_ownership(workspace: Path, others: list[Path], since: float) -> None:
    """Gives the workspace's owner all that root has made or changed there since the step began.

    A container runs as root, and root's files would break the next checkout on that runner.
    """
    owner = workspace.stat()
    if os.geteuid() != 0 or owner.st_uid == 0:
        return
    for root in [workspace, *(path for path in others if not path.is_relative_to(workspace))]:
        for path in _all_within(root):
            with suppress(OSError):
                status = os.lstat(path)
                if status.st_uid == 0 and status.st_ctime >= since:
                    os.lchown(path, owner.st_uid, owner.st_gid)


def _all_within(root: Path) -> Iterator[str]:
    yield str(root)
    for directory, directories, files in os.walk(root):
        yield from (os.path.join(directory, name) for name in directories + files)
