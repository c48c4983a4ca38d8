"""A run as JUnit XML: its jobs, or the cases of their own reports.

Retries are in the form that Maven Surefire gives them.
"""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ci_parallel.core.attempts import Case, JunitReport
from ci_parallel.core.keys import (
    groups_around,
    indexes_in,
    item_keys_in,
    step_of_round,
    without_indexes,
    without_rounds,
)
from ci_parallel.core.results import GROUP_KINDS
from ci_parallel.core.text import printable
from ci_parallel.core.values import Json, listing, to_text
from ci_parallel.report.timeline.model import Timeline, is_counted, read_timeline
from ci_parallel.report.timeline.steps import UNFINISHED, UNSTARTED, Row
from ci_parallel.store.directory import JUNIT_MARK
from ci_parallel.store.log_records import LogRecord, Verdict, is_end
from ci_parallel.store.rebuilding import report_from

_LONGEST_OUTPUT = 16 * 1024
_LONGEST_NAME = 200
_NOT_IN_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")
_TOLERATED = " (tolerated)"
_TOTALS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def junit_of(directory: Path, verdict: Verdict | None = None) -> str:
    """Returns the XML, with a suite for each of the plan's own steps. Raises UsageError.

    `verdict` is that of a run whose turn log does not have its last line yet.
    """
    reports: dict[str, JunitReport] = {}
    timeline = read_timeline(directory, partial(_take_report, reports))
    if verdict:
        timeline["status"], timeline["error"] = verdict["status"], verdict["error"]
    steps = {step["key"]: step for step in (*timeline["jobs"], *timeline["groups"]) if step["key"]}
    root = Element("testsuites", name=_clean(timeline.get("name") or "ci-parallel"))
    suites: dict[str, list[Row]] = {}
    for step in _cases_among(steps):
        suites.setdefault(_outermost(step["key"]), []).append(step)
    for name, cases in suites.items():
        suite = SubElement(root, "testsuite", name=name)
        cases.sort(key=lambda step: indexes_in(step["key"]))
        for step in cases:
            suite.extend(_cases_of(step, steps, reports.get(step["key"])))
    if timeline["status"] != "completed" and not _shows_failure(root):
        root.append(_suite_for_the_run(timeline))
    for element in (*root, root):
        _add_totals(element)
    indent(root)
    # Character references mean the same in XML, but cannot form a workflow command in a log.
    text = tostring(root, "unicode").replace("##[", "##&#91;")
    text = re.sub(r"(?m)^([^\S\n]*):", r"\1&#58;", text)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{JUNIT_MARK}\n{text}'


def _take_report(reports: dict[str, JunitReport], record: LogRecord) -> LogRecord:
    """Moves a job's report into `reports`, and shortens the rest of its record."""
    if is_end(record):
        if report := report_from(record):
            reports[record["key"]] = report
            del record["tests"]
        record.pop("request", None)
        record["response"] = _end_of(record.get("response"))
        record["stderr"] = _end_of(record.get("stderr"))
    return record


def _end_of(text: str | None) -> str | None:
    return "…" + text[-_LONGEST_OUTPUT:] if text and len(text) > _LONGEST_OUTPUT else text


def _outermost(key: str) -> str:
    return (*groups_around(key), key)[0]


def _cases_among(steps: dict[str, Row]) -> Iterator[Row]:
    """Yields the jobs, and each gate or group that failed with an error of its own."""
    for key, step in steps.items():
        has_own_error = step["status"] == "failed" and step.get("own_fault")
        is_case = step["kind"] not in GROUP_KINDS or has_own_error
        if is_case and not step_of_round(key) and is_counted(key, steps):
            yield step


def _cases_of(step: Row, steps: dict[str, Row], report: JunitReport | None) -> Iterator[Element]:
    """The job stays a case itself if its report does not show how it ended, as after a crash."""
    cases, batch = report.cases if report else (), _batch_around(step, steps)
    yield from (_reported_case(case, step.get("tolerated", False)) for case in cases)
    if step["status"] == "cancelled" and batch and (error := step.get("error")):
        yield from (_not_run(step, value, error["message"]) for value in batch)
        return
    if not (report and _shows_end(report, step)):
        yield _case(step, steps)
    if step["status"] == "failed" and batch and report:
        for position in report.items_without_cases:
            yield _not_run(step, batch[position], "its batch failed, and reported no test of it")


def _shows_end(report: JunitReport, step: Row) -> bool:
    if step["status"] == "failed":
        return any(case.failure for case in report.cases)
    if step.get("flaky") and report.cases:
        return any(part.tag.startswith("flaky") for case in report.cases for part in case.parts)
    return step["status"] == "completed"


def _batch_around(step: Row, steps: dict[str, Row]) -> list[Json]:
    """The items of the batch that the step is, or is directly within."""
    item_keys = item_keys_in(step["key"])
    return _items_in(steps[item_keys[-1]]) if item_keys and item_keys[-1] in steps else []


def _items_in(batch: Row) -> list[Json]:
    values = batch.get("item")
    return values if "item_weights" in batch and isinstance(values, list) else []


def _not_run(step: Row, value: Json, why: str) -> Element:
    name = _clean(to_text(value)[:_LONGEST_NAME])
    case = Element("testcase", classname=_path_of(step).replace("/", "."), name=name, time="0.000")
    SubElement(case, "skipped", message=_clean(f"not run: {why}"))
    return case


def _path_of(step: Row) -> str:
    return without_rounds(without_indexes(step["key"])).replace("[]", "")


def _reported_case(case: Case, is_tolerated: bool) -> Element:
    element = Element("testcase", classname=_clean(case.classname), name=_clean(case.name))
    element.set("time", f"{case.duration_ms / 1000:.3f}")
    _set_given(element, file=case.file, line=str(case.line or ""))
    for part in case.parts:
        note = _TOLERATED if is_tolerated and part.tag in ("failure", "error") else ""
        inner = SubElement(element, part.tag)
        _set_given(inner, message=part.message + note, type=part.type)
        if part.tag.startswith(("flaky", "rerun")):
            inner = SubElement(inner, "stackTrace")
        inner.text = _clean(part.details)
    return element


def _set_given(element: Element, **attributes: str | None) -> None:
    element.attrib.update({name: _clean(text) for name, text in attributes.items() if text})


def _case(step: Row, steps: dict[str, Row]) -> Element:
    path = _path_of(step)
    case = Element("testcase", classname=path.replace("/", "."), name=_name(step, path, steps))
    ran_for = 0 if step["start"] is None else step["end"] - step["start"]
    case.set("time", f"{step.get('duration_ms', ran_for * 1000) / 1000:.3f}")
    status, error = step["status"], step.get("error")
    if status == "failed" and error:
        message = error["message"] + (_TOLERATED if step.get("tolerated") else "")
        _add_problem(case, "failure", message, error["code"])
    elif status == UNFINISHED:
        _add_problem(case, "error", "it never finished: the run was killed", "CANCELLED")
    elif status == UNSTARTED:
        SubElement(case, "skipped", message="it never started: the run was killed")
    elif status != "completed":
        SubElement(case, "skipped", message=_clean(error["message"] if error else step["reason"]))
    if status == "failed" or step.get("flaky"):
        tag = "rerunFailure" if status == "failed" else "flakyFailure"
        for retry in step["retries"]:
            earlier = SubElement(case, tag, message=_clean(retry["error"]), type="retried")
            SubElement(earlier, "stackTrace").text = _clean(retry["error"])
    for tag, text in (("system-out", step.get("response")), ("system-err", step.get("stderr"))):
        if text:
            SubElement(case, tag).text = _clean(text)
    return case


def _name(step: Row, path: str, steps: dict[str, Row]) -> str:
    """Names a case by its items and not their positions, so that adding items renames no test."""
    item_keys = list(item_keys_in(step["key"]))
    names = [_item_name(steps.get(key, {"key": key})) for key in item_keys]
    if step["key"] not in item_keys:
        names.append(step.get("name") or path.rpartition("/")[2])
    return _clean(" / ".join(names))


def _item_name(item: Row) -> str:
    if "item_key" not in item and (values := _items_in(item)):
        return listing([to_text(value)[:_LONGEST_NAME] for value in values], most=1)
    name = item.get("item_key", item.get("item"))
    if name is None:
        name = item.get("about") or item.get("name") or item["key"]
    return to_text(name)[:_LONGEST_NAME]


def _shows_failure(root: Element) -> bool:
    problems = (*root.iter("failure"), *root.iter("error"))
    return any(not problem.get("message", "").endswith(_TOLERATED) for problem in problems)


def _suite_for_the_run(timeline: Timeline) -> Element:
    """A run that was stopped or killed must not look green."""
    error = timeline["error"] or {"code": "CANCELLED", "message": "the run never finished"}
    suite = Element("testsuite", name="ci-parallel")
    case = SubElement(suite, "testcase", classname="ci-parallel", name="the run", time="0.000")
    _add_problem(case, "error", error["message"], error["code"])
    return suite


def _add_problem(case: Element, tag: str, message: str, code: str) -> None:
    SubElement(case, tag, message=_clean(message), type=code).text = _clean(message)


def _add_totals(element: Element) -> None:
    cases = list(element.iter("testcase"))
    element.set("tests", str(len(cases)))
    for name, tag in _TOTALS.items():
        element.set(name, str(sum(case.find(tag) is not None for case in cases)))
    element.set("time", f"{sum(float(case.attrib['time']) for case in cases):.3f}")


def _clean(text: str) -> str:
    return _NOT_IN_XML.sub("\ufffd", printable(text))
