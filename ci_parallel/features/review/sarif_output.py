"""Writes a review as SARIF 2.1.0, for GitHub's code scanning."""

import os
import posixpath
from collections.abc import Sequence
from urllib.parse import quote

from ci_parallel import __version__
from ci_parallel.core.attempts import LeftOut
from ci_parallel.core.results import Finding
from ci_parallel.core.values import Json
from ci_parallel.features.review.gathering import Review

_SARIF_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)


def sarif_of(
    findings: Sequence[Finding],
    review: Review,
    *,
    rule: str,
    category: str,
    prefix: str,
    is_mock: bool,
) -> Json:
    """`prefix` is the workspace's path within the repository.

    Code scanning rejects a run that is not successful, and so closes no alert because of it. It
    also rejects a second upload in the same `category`.
    """
    about = {"text": f"Findings of the step '{rule}'"}
    described = {"id": rule, "shortDescription": about, "fullDescription": about, "help": about}
    errors = [*(review.failed if review.is_void else review.unexcused)]
    errors += [LeftOut(rule, "this is a mock run")] if is_mock else []
    fatal = set(errors)
    notifications = [
        {
            "level": "error" if entry in fatal else "note",
            "message": {"text": _escape_braces(f"Not reviewed: {entry.path} ({entry.reason})")},
        }
        for entry in dict.fromkeys([*errors, *review.not_reviewed])
    ]
    run = {
        "tool": {"driver": {"name": "ci-parallel", "version": __version__, "rules": [described]}},
        "automationDetails": {"id": f"{category}/"},
        "invocations": [
            {"executionSuccessful": not errors, "toolExecutionNotifications": notifications}
        ],
        "results": [_sarif_result(finding, rule, prefix) for finding in findings],
    }
    return {"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}


def _sarif_result(finding: Finding, rule: str, prefix: str) -> Json:
    # GitHub rejects a whole file for one result without a location.
    path = posixpath.normpath(posixpath.join(prefix, (finding.path or "").lstrip("/")))
    artifact = {"uri": quote(os.fsencode(path))}
    region = {"startLine": finding.line, "endLine": finding.last_line}
    result = {
        "ruleId": rule,
        "level": finding.severity,
        "message": {"text": _escape_braces(finding.message)},
        "locations": [{"physicalLocation": {"artifactLocation": artifact, "region": region}}],
    }
    if finding.suggestion is not None:
        # Without columns, a region would leave out the last line's break.
        whole_lines = {**region, "startColumn": 1, "endLine": finding.last_line + 1, "endColumn": 1}
        text = finding.suggestion and finding.suggestion.removesuffix("\n") + "\n"
        replacement = {"deletedRegion": whole_lines, "insertedContent": {"text": text}}
        change = {"artifactLocation": artifact, "replacements": [replacement]}
        result["fixes"] = [{"artifactChanges": [change]}]
    return result


def _escape_braces(text: str) -> str:
    """Doubles the braces, since single ones are placeholders in a SARIF message."""
    return text.replace("{", "{{").replace("}", "}}")
