"""The timeline as one HTML page that needs no network."""

from importlib.resources import files

from ci_parallel.core.values import Json, to_text
from ci_parallel.report.records import Record
from ci_parallel.system.jsonio import dumps
from ci_parallel.system.redaction import Secrets

# Shared among the jobs, so that the page of a huge run still opens at once.
_CHARACTERS_OF_TEXT = 12_000_000
_MOST_FOR_ONE_TEXT = 200_000
_LEAST_FOR_ONE_TEXT = 200


def timeline_page(timeline: Record, secrets: Secrets | None = None) -> str:
    redact = (secrets or Secrets()).redact
    share = _CHARACTERS_OF_TEXT // (2 * len(timeline["jobs"]) or 1)
    most = min(_MOST_FOR_ONE_TEXT, max(_LEAST_FOR_ONE_TEXT, share))

    def shown(value: Json) -> str:
        text = redact(to_text(value))
        return text if len(text) <= most else f"{text[:most]}\n[… the turn log has the rest …]"

    jobs = []
    for job in timeline["jobs"]:
        texts = {
            name: shown(job[name])
            for name in ("name", "item", "response", "stderr")
            if job.get(name) is not None
        }
        request = {name: shown(value) for name, value in (job.get("request") or {}).items()}
        retries = [{**retry, "error": shown(retry["error"])} for retry in job["retries"]]
        error = job.get("error") and {**job["error"], "message": shown(job["error"]["message"])}
        jobs.append({**job, **texts, "request": request, "retries": retries, "error": error})

    # No text may close the script element that it stands in.
    data = (
        dumps({**timeline, "jobs": jobs, "groups": []})
        .decode()
        .replace("<", "\\u003c")
        .replace("#", "\\u0023")
    )
    page = files("ci_parallel.report") / "page"
    html = (page / "timeline.html").read_text("utf-8")
    for name in ("timeline.css", "timeline.js"):
        html = html.replace(f"/* {name} */", (page / name).read_text("utf-8"))
    return html.replace("/* data */", data)
