"""Findings as SARIF 2.1.0."""

import os
import posixpath
from urllib.parse import quote

from ci_parallel import __version__
from ci_parallel.core.findings import Finding
from ci_parallel.core.results import LeftOut
from ci_parallel.core.review import Review
from ci_parallel.core.values import Json

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)


def sarif_of(review: Review, source: str, prefix: str, *, is_mock: bool) -> Json:
    """`source` is the id of the step that reviewed. `prefix` leads from the repository's top."""
    about = {"text": f"Findings of the step '{source}'"}
    rule = {"id": source, "shortDescription": about, "fullDescription": about, "help": about}
    failed = [*review.failed, *[LeftOut(source, "this is a mock run")] * is_mock]
    notifications = [
        {"level": level, "message": {"text": _literal(f"Not reviewed: {path} ({reason})")}}
        for level, entries in (("error", failed), ("note", review.left_out))
        for path, reason in entries
    ]
    run = {
        "tool": {"driver": {"name": "ci-parallel", "version": __version__, "rules": [rule]}},
        "invocations": [
            {"executionSuccessful": not failed, "toolExecutionNotifications": notifications}
        ],
        "results": [_result_of(finding, source, prefix) for finding in review.findings],
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _result_of(finding: Finding, rule: str, prefix: str) -> Json:
    # GitHub rejects a whole file for one result without a location.
    path = posixpath.normpath(posixpath.join(prefix, (finding.path or "").lstrip("/")))
    artifact = {"uri": quote(os.fsencode(path))}
    region = {"startLine": finding.line, "endLine": finding.last_line}
    result = {
        "ruleId": rule,
        "level": finding.severity,
        "message": {"text": _literal(finding.message)},
        "locations": [{"physicalLocation": {"artifactLocation": artifact, "region": region}}],
    }
    if finding.suggestion:
        replacement = {"deletedRegion": region, "insertedContent": {"text": finding.suggestion}}
        change = {"artifactLocation": artifact, "replacements": [replacement]}
        result["fixes"] = [{"artifactChanges": [change]}]
    return result


def _literal(text: str) -> str:
    """In a message, single braces are placeholders."""
    return text.replace("{", "{{").replace("}", "}}")
