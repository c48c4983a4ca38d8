"""Tells which files of an output directory a later run needs in order to resume from it."""

from pathlib import Path

from ci_parallel.core.keys import groups_around
from ci_parallel.store.artifact_index import ARTIFACT_INDEX, ARTIFACTS, read_claims, read_index
from ci_parallel.store.directory import APPLIED, CARRIED, HEARTBEAT, SAVED, TURN_LOG
from ci_parallel.store.log_records import is_end
from ci_parallel.store.reading import read_turn_log
from ci_parallel.system.logs import log_name, patch_name


def files_for_resume(directory: Path) -> list[Path]:
    """Lists the files that `resume` reads. Blocks, and raises UsageError for a later format.

    A re-run also reads the other logs and artifacts, and so takes the whole directory.
    """
    names = {TURN_LOG, CARRIED, SAVED, APPLIED, HEARTBEAT, ARTIFACT_INDEX}
    # The jobs with `reuse: true`, and the groups around them.
    reusable: set[str] = set()
    if (directory / TURN_LOG).is_file():
        for record in read_turn_log(directory / TURN_LOG, skip_malformed=True):
            if is_end(record):
                key = record["key"]
                if "response_sha256" in record:
                    names.add(log_name(key))
                if record.get("patch_sha256"):
                    names.add(patch_name(key))
                if "reuse" in record and "fingerprint" in record:
                    reusable.update(groups_around(key), [key])
    claims = read_claims(directory)
    claimed = {path for key in reusable & claims.keys() for path in claims[key]}
    for path, artifact in read_index(directory).items():
        if artifact.key or path in claimed:
            names.add(f"{ARTIFACTS}/{path}")
    return [directory / name for name in sorted(names) if (directory / name).is_file()]
