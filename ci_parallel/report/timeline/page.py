"""The timeline as one HTML page that needs no network."""

from importlib.resources import files
from pathlib import Path

from ci_parallel.core.keys import item_keys_in
from ci_parallel.core.values import Json, to_text
from ci_parallel.report.timeline.model import directory_of, is_trouble, read_timeline, rows_of
from ci_parallel.report.timeline.outputs import attempts_in, both_ends, printed_by
from ci_parallel.report.timeline.steps import UNFINISHED
from ci_parallel.store.reading import Record, count_steps
from ci_parallel.system.jsonio import dumps
from ci_parallel.system.redaction import Secrets

# In characters. They are shared out, so that the page of a huge run still opens at once.
_FOR_FAILURES = 8_000_000
_FOR_THE_REST = 4_000_000
_MOST_FOR_A_FAILURE = 400_000
_MOST_FOR_ANOTHER = 100_000
_LEAST = 200
# Items are searched.
_LEAST_FOR_AN_ITEM = 1000
_SCRIPTS = ("format.js", "ansi.js", "chart.js", "list.js", "details.js", "main.js")


def timeline_page(path: Path, secrets: Secrets, *, is_beside_logs: bool = False) -> str:
    """Its links are relative if it `is_beside_logs`. Raises UsageError."""
    texts = _Texts(path, secrets)
    timeline = read_timeline(path, texts.shorten, secrets)
    rows = list(map(texts.with_output, rows_of(timeline)))
    items = {one["key"]: one["item"] for one in timeline["groups"] if "item" in one}
    for row in rows if items else ():
        if around := [items[key] for key in item_keys_in(row["key"]) if key in items]:
            row["outer_item"] = both_ends("\n".join(around), _LEAST_FOR_AN_ITEM)
    texts.add_patches(timeline["changes"])
    base = "" if is_beside_logs else f"{directory_of(path).resolve().as_uri()}/"
    shown = {name: value for name, value in timeline.items() if name not in ("jobs", "groups")}
    # No text may close the script element that it stands in, or be a workflow command.
    data = dumps({**shown, "rows": rows, "base": base}).decode()
    data = data.replace("<", "\\u003c").replace("#", "\\u0023")
    assets = files("ci_parallel.report.timeline") / "assets"
    script = "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    html = (assets / "page.html").read_text("utf-8")
    html = html.replace("/* style */", (assets / "page.css").read_text("utf-8"))
    return html.replace("/* script */", script).replace("/* data */", data)


class _Texts:
    """Masks each text again, and cuts it to its share of the page."""

    def __init__(self, path: Path, secrets: Secrets) -> None:
        self._directory = directory_of(path)
        self._secrets = secrets
        started, failed = count_steps(path)
        self._usual = min(_MOST_FOR_ANOTHER, max(_LEAST, _FOR_THE_REST // (2 * started or 1)))
        # Jobs that never ended count as failures. There are seldom more than 32.
        self._for_a_failure = min(_MOST_FOR_A_FAILURE, max(_LEAST, _FOR_FAILURES // (failed + 32)))

    def shorten(self, record: Record) -> Record:
        most = self._room_for(record)
        for name in (
            "name",
            "response",
            "stderr",
            "item_key",
            "cache_miss",
            "command",
            "first_line",
        ):
            if record.get(name) is not None:
                record[name] = self._shown(record[name], most)
        if "item" in record:
            record["item"] = self._shown(record["item"], max(most, _LEAST_FOR_AN_ITEM))
        if request := record.get("request"):
            record["request"] = {name: self._shown(one, most) for name, one in request.items()}
        if error := record.get("error"):
            error["message"] = self._shown(error["message"], self._for_a_failure)
        if changes := record.get("changes"):
            changes["files"] = list(map(self._secrets.redact, changes["files"]))
        return record

    def with_output(self, row: Record) -> Record:
        """Only the log has both streams in their order, and the earlier attempts."""
        is_plain = row["status"] == "completed" and not (row["retries"] or row.get("stderr"))
        row["is_trouble"] = is_trouble(row)
        if row["kind"] != "http" and not is_plain:
            row["printed"] = printed_by(row, self._directory, self._room_for(row), self._secrets)
        if row.get("printed") and row["kind"] == "run":
            row["response"] = row["stderr"] = None
        return row

    def add_patches(self, changes: list[Record]) -> None:
        most = min(_MOST_FOR_A_FAILURE, max(_LEAST, _FOR_THE_REST // (len(changes) or 1)))
        for one in filter(lambda one: one["patch_file"], changes):
            one["diff"] = "".join(
                attempts_in(self._directory, one["patch_file"], 1, most, self._secrets)
            )

    def _room_for(self, step: Record) -> int:
        has_failed = step.get("status") in ("failed", UNFINISHED) or step.get("is_trouble")
        return max(self._usual, self._for_a_failure) if has_failed else self._usual

    def _shown(self, value: Json, most: int) -> str:
        return both_ends(self._secrets.redact(to_text(value)), most)
