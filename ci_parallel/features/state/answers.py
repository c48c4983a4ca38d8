"""The part of an output directory that a later run needs to resume from it."""

import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

from ci_parallel.core.errors import UsageError
from ci_parallel.features.resume.carried import Reusable, is_paid_for, is_wanted
from ci_parallel.store.directory import APPLIED, CARRIED, SAVED, TURN_LOG
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.reading import is_line_of, read_turn_log
from ci_parallel.system.archives import ArchiveError
from ci_parallel.system.scratch import Scratch


def extract_answers(run: Path, target: Path, encoder: RecordEncoder, *, only_paid: bool) -> int:
    """Writes a run's answers, without its logs and requests, and returns how many it has. Blocks.

    The passes of commands without `reuse` stay behind, since only a re-run may take those.
    Raises OSError and UsageError.
    """
    (target / APPLIED).parent.mkdir(parents=True)
    with closing(Scratch()) as scratch:
        reusable = Reusable(scratch, encoder)
        count = len(reusable.read(run, only=is_paid_for if only_paid else is_wanted))
        reusable.prune(target, logged_again=())
    for name in (SAVED, APPLIED):
        if (run / name).is_file():
            shutil.copyfile(run / name, target / name)
    # The file is what makes the directory a run, whose `saved.jsonl` is read.
    (target / CARRIED).touch()
    return count


def check_resumable(run: Path) -> None:
    """Removes a download that would make resume reject the plan, and raises ArchiveError."""
    is_start = partial(is_line_of, "run_started")
    try:
        for path in filter(Path.exists, (run / TURN_LOG, run / CARRIED)):
            list(read_turn_log(path, only=is_start, skip_malformed=True))
    except UsageError:
        shutil.rmtree(run)
        raise ArchiveError("it is damaged, or from a later release") from None
