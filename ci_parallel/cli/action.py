"""The entry point of both actions: runs what the `INPUT_*` variables ask for, and uploads it."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ci_parallel.cli.foreground import RunAftermath, run_in_foreground
from ci_parallel.core.bounds import (
    DEFAULT_CACHE_BYTES,
    DEFAULT_CACHE_DIR,
    DEFAULT_OUTPUT_DIR,
    PROGRESS_STYLES,
)
from ci_parallel.core.errors import UsageError
from ci_parallel.core.results import Display
from ci_parallel.core.text import to_utf8
from ci_parallel.core.units import parse_size
from ci_parallel.features.shards.division import parse_shard
from ci_parallel.github.artifacts import UploadError, upload
from ci_parallel.github.commands import ACTION_INPUTS, command, relative_to_workspace
from ci_parallel.github.inputs import ActionInputs
from ci_parallel.report.timeline.rendering import timeline_page
from ci_parallel.run.request import RunRequest
from ci_parallel.store.directory import (
    TIMELINE,
    supersede,
)
from ci_parallel.system.files import atomic_write, reason
from ci_parallel.system.signals import Interruption
from ci_parallel.system.tasks import in_thread

# File times are coarser than the clock.
_CLOCK_SLACK_SECONDS = 0.05
# After a signal, the timeline page is given up if it would leave the upload less than this.
_UPLOAD_SECONDS = 2.0


def run_action(*, on_host: bool) -> int:
    """Returns the exit code. Raises UsageError."""
    began = time.time() - _CLOCK_SLACK_SECONDS
    inputs = ActionInputs(dict(os.environ))
    checkout = Path(os.environ.get("GITHUB_WORKSPACE") or ".").resolve()
    workspace = _enter(checkout / inputs.text("working-directory"))
    if inputs.text("output-dir"):
        supersede(workspace / inputs.text("output-dir"), spare_shards=bool(inputs.text("merge")))
    shard = parse_shard(inputs.text("shard")) if inputs.text("shard") else None
    unique = inputs.unique_name(shard and shard.number)
    name, days = inputs.artifact_name(unique), inputs.retention_days
    uploads = inputs.flag("upload-artifact", default=True)
    progress = inputs.choice("progress", PROGRESS_STYLES)
    size = inputs.text("cache-size")
    request = RunRequest(
        source=inputs.plan(workspace),
        options=inputs.options,
        workspace=workspace,
        environ={key: value for key, value in os.environ.items() if not key.startswith("INPUT_")},
        action_inputs={name: inputs.text(name) for name in ACTION_INPUTS},
        output_dir=Path(inputs.text("output-dir") or f"{DEFAULT_OUTPUT_DIR}/{unique}"),
        resume=Path(inputs.text("resume")) if inputs.text("resume") else None,
        shard=shard,
        merge=inputs.merge_directories(workspace),
        timings=Path(inputs.text("timings")) if inputs.text("timings") else None,
        # actions/cache takes `~` too.
        cache_dir=Path(os.path.expanduser(inputs.text("cache-dir") or DEFAULT_CACHE_DIR)),
        cache_bytes=parse_size(size, "the input `cache-size`") if size else DEFAULT_CACHE_BYTES,
        uses_cache=not inputs.flag("no-cache", default=False),
        is_mock=inputs.flag("mock", default=False),
        display=Display.LIVE if progress == "live" else Display.AT_END,
        is_container_action=not on_host,
        boundary=checkout if workspace.is_relative_to(checkout) else None,
    )

    async def publish(run: RunAftermath) -> None:
        await _write_timeline(run)
        if uploads and run.context.output.may_hold_secrets:
            message = "the artifact was not uploaded: a write error kept a secret from being masked"
            run.writer.line(command("warning", message))
        elif uploads:
            await _upload(run, name, days)

    try:
        return run_in_foreground(
            request, progress, artifact_name=name if uploads else "", afterwards=publish
        )
    finally:
        if not on_host:
            restore_ownership(checkout, [request.output_path, request.cache_path], since=began)


def _enter(directory: Path) -> Path:
    try:
        os.chdir(directory)
    except OSError as error:
        raise UsageError(
            f"the input `working-directory`: cannot enter {directory}: {reason(error)}"
        ) from None
    return Path.cwd()


async def _write_timeline(run: RunAftermath) -> None:
    context = run.context
    page = in_thread(
        partial(timeline_page, context.output.path, context.secrets, is_beside_logs=True)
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


async def _upload(run: RunAftermath, name: str, days: int | None) -> None:
    context = run.context
    task = asyncio.ensure_future(
        upload(name, context.output.path, context.output.files(), days, context.request.environ)
    )
    await _until_deadline(task, run.interruption)
    try:
        await task
    except (UploadError, asyncio.CancelledError) as error:
        directory = relative_to_workspace(context.output.path, context.request.environ)
        message = (
            "the artifact was not uploaded: "
            f"{str(error) or 'the step was cancelled, and time ran out'}. "
            f"The files are in {directory}; upload that directory in a later step, "
            "and set `upload-artifact: false`"
        )
        run.writer.line(command("warning", context.secrets.redact(message)))
    else:
        run.writer.line(f"{'artifact':<9} {name}")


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
