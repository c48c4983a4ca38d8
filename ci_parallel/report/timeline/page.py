"""The timeline as one HTML page that needs no network."""

from importlib.resources import files
from pathlib import Path

from ci_parallel.core.values import Json, to_text
from ci_parallel.report.timeline.model import read_timeline
from ci_parallel.store.reading import Record, count_started_steps
from ci_parallel.system.jsonio import dumps
from ci_parallel.system.redaction import Secrets

# Shared among the jobs, so that the page of a huge run still opens at once.
_CHARACTERS_OF_TEXT = 12_000_000
_MOST_FOR_ONE_TEXT = 200_000
_LEAST_FOR_ONE_TEXT = 200


def timeline_page(directory: Path, secrets: Secrets | None = None) -> str:
    """Raises UsageError."""
    redact = (secrets or Secrets()).redact
    share = _CHARACTERS_OF_TEXT // (2 * count_started_steps(directory) or 1)
    most = min(_MOST_FOR_ONE_TEXT, max(_LEAST_FOR_ONE_TEXT, share))

    def shown(value: Json) -> str:
        text = redact(to_text(value))
        return text if len(text) <= most else f"{text[:most]}\n[… the turn log has the rest …]"

    def shorten(record: Record) -> Record:
        if "key" in record:
            for name in ("name", "item", "response", "stderr"):
                if record.get(name) is not None:
                    record[name] = shown(record[name])
            request = record.get("request") or {}
            record["request"] = {name: shown(value) for name, value in request.items()}
            if error := record.get("error"):
                error["message"] = shown(error["message"])
            if changes := record.get("changes"):
                changes["files"] = list(map(redact, changes["files"]))
        return record

    timeline = read_timeline(directory, shorten)
    jobs = [{"request": {}, "error": None, **job} for job in timeline["jobs"]]
    # No text may close the script element that it stands in.
    data = (
        dumps({**timeline, "jobs": jobs, "groups": []})
        .decode()
        .replace("<", "\\u003c")
        .replace("#", "\\u0023")
    )
    page = files("ci_parallel.report.timeline")
    html = (page / "timeline.html").read_text("utf-8")
    for name in ("timeline.css", "timeline.js"):
        html = html.replace(f"/* {name} */", (page / name).read_text("utf-8"))
    return html.replace("/* data */", data)
