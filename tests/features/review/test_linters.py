"""SARIF from a command, in the shapes that ESLint, semgrep and golangci-lint give it."""

import json

import pytest

from tests.features.review.test_findings import not_reviewed, plan_of

SOURCE = "let a = 1;\nvar é = 2;\nuse(a);\n"


def at(uri, region=None, **more):
    place = {"artifactLocation": {"uri": uri, **more}, **({"region": region} if region else {})}
    return [{"physicalLocation": place}]


def sarif(results, rules=(), **run):
    tool = {"driver": {"name": "tool", "rules": list(rules)}}
    return {"version": "2.1.0", "runs": [{"tool": tool, "results": results, **run}]}


def result(uri, region=None, text="a bug", **more):
    return {"message": {"text": text}, "locations": at(uri, region or {"startLine": 1}), **more}


def lint(project, document, then="true", findings=None, **keys):
    project.write("src/a b%20.js", SOURCE)
    project.write("report.sarif", document)
    job = {"run": f"cat {project / 'report.sarif'}; {then}", "output_schema": "findings", **keys}
    return project.run(plan_of(job, **({"fail_on": "error"} if findings is None else findings)))


def found(ran, *fields):
    return [tuple(one[field] for field in fields) for one in ran["all"]["output"]]


def eslint(project, *, has_parse_error=False):
    uri = (project / "src/a b%20.js").as_uri()
    region = {"startLine": 2, "startColumn": 1, "endLine": 3, "endColumn": 1}
    results = [
        result(uri, region, "Unexpected var.", level="warning", ruleId="no-var", suppressions=[]),
        result(uri, level="error", ruleId="off", suppressions=[{"kind": "inSource"}]),
    ]
    notification = {
        "level": "error",
        "message": {"text": "Parsing error: Unexpected token )"},
        "locations": at((project / "src/broken.js").as_uri(), {"startLine": 1}),
        "descriptor": {"id": "ESL0999"},
    }
    invocation = {"toolConfigurationNotifications": [notification], "executionSuccessful": False}
    return sarif(results, **({"invocations": [invocation]} if has_parse_error else {}))


def test_eslint(project):
    ran = lint(project, eslint(project), then="exit 1")
    assert ran.code == 0
    assert found(ran, "path", "line", "end_line", "severity", "message") == [
        ("src/a b%20.js", 2, None, "warning", "Unexpected var. (no-var)")
    ]


@pytest.mark.parametrize("then", ["true", "exit 1"])
@pytest.mark.parametrize("keys", [{}, {"tolerate": "all"}])
def test_a_tool_that_says_that_it_failed_has_reviewed_nothing(project, then, keys):
    ran = lint(project, eslint(project, has_parse_error=True), then, **keys)
    assert (ran.code, found(ran, "line")) == (1, [(2,)])
    assert "it failed: src/broken.js: Parsing error" in not_reviewed(ran)["lint"]


def test_semgrep_in_a_working_directory(project):
    location = at("a b%20.js", {"startLine": 1, "endLine": 2}, uriBaseId="%SRCROOT%")
    results = [
        {"ruleId": "rules.eval", "message": {"text": "No {eval}"}, "locations": location},
        {"ruleId": "unknown", "message": {"text": "Hm"}, "locations": location},
        result("a b%20.js", ruleId="rules.eval", suppressions=[{"kind": "inSource"}]),
    ]
    rules = [{"id": "rules.eval", "defaultConfiguration": {"level": "error"}}]
    notes = [{"level": "warning", "message": {"text": "Syntax error at line b.js:1"}}]
    invocations = [{"executionSuccessful": True, "toolExecutionNotifications": notes}]
    ran = lint(project, sarif(results, rules, invocations=invocations), working_directory="src")
    assert found(ran, "path", "end_line", "severity", "message") == [
        ("src/a b%20.js", 2, "warning", "Hm (unknown)"),
        ("src/a b%20.js", 2, "error", "No {eval} (rules.eval)"),
    ]
    assert "the tool warns: Syntax error at line b.js:1" in ran.stderr


def test_golangci_lint_prints_statistics_after_it(project):
    entry = {**result("x"), "level": "error", "locations": at("src/a b%20.js", index=0)}
    ran = lint(project, sarif([entry]), then="printf '1 issues:\\n* errcheck: 1\\n'; exit 1")
    assert (ran["lint"]["status"], found(ran, "path", "line")) == (
        "completed",
        [("src/a b%20.js", 1)],
    )


def test_what_the_standard_allows_besides(project):
    rule = {"id": "R1", "messageStrings": {"m": {"text": "{0} is {{bad}}"}}}
    indexed = [{"physicalLocation": {"artifactLocation": {"index": 0}}}]
    results = [
        {"ruleIndex": 0, "message": {"id": "m", "arguments": ["x"]}, "locations": indexed},
        {"message": {"text": "Nowhere"}, "level": "none"},
        result("src/other.js", kind="pass"),
        result("gone.js", suppressions=[{"status": "rejected"}]),
    ]
    run = {
        "artifacts": [{"location": {"uri": "a%20b%2520.js", "uriBaseId": "SRC"}}],
        "originalUriBaseIds": {"SRC": {"uri": f"{(project / 'src').as_uri()}/"}},
    }
    assert found(lint(project, sarif(results, [rule], **run)), "path", "severity", "message") == [
        (None, "note", "Nowhere"),
        ("gone.js", "warning", "a bug"),
        ("src/a b%20.js", "warning", "x is {bad} (R1)"),
    ]


@pytest.mark.parametrize(
    ("replacements", "suggestion"),
    [
        ([((2, 1, 2, 4), "let"), ((2, 9, 2, 10), "3")], "let é = 3;\n"),
        ([((2, 1, 3, 1), None)], ""),
        ([((2, 5, 3, 1), None)], None),
        ([((1, 1, 1, 1), "import x;\n"), ((2, 1, 2, 4), "let")], None),
        ([((3, 1, 3, 4), "call")], None),
    ],
)
def test_a_fix_is_a_suggestion_if_it_stays_within_the_findings_lines(
    project, replacements, suggestion
):
    names = ("startLine", "startColumn", "endLine", "endColumn")
    change = {
        "artifactLocation": {"uri": "src/a b%20.js"},
        "replacements": [
            {"deletedRegion": dict(zip(names, region, strict=True))}
            | ({"insertedContent": {"text": text}} if text else {})
            for region, text in replacements
        ],
    }
    entry = result("src/a b%20.js", {"startLine": 2}, fixes=[{"artifactChanges": [change]}])
    assert found(lint(project, sarif([entry])), "suggestion") == [(suggestion,)]


@pytest.mark.parametrize(
    ("document", "then", "message"),
    [
        ({"runs": []}, "true", "has no `results`"),
        (sarif(None), "true", "has no `results`"),
        (sarif([], invocations=[{"executionSuccessful": False}]), "true", "was not successful"),
        (sarif([{"locations": 1}]), "true", "not valid SARIF"),
        (sarif([]), "exit 1", "exited with code 1"),
        (sarif([result("a")]), "exit 2", "exited with code 2"),
        (json.dumps(sarif([]))[:-9], "true", "is not JSON"),
    ],
)
def test_what_is_no_review_fails_the_job(project, document, then, message):
    assert message in lint(project, document, then).error


def test_exit_1_stands_if_no_fail_on_judges_the_findings(project):
    ran = lint(project, sarif([result("a")]), "exit 1", findings={})
    assert (ran.code, found(ran, "path")) == (1, [("a",)])


@pytest.mark.parametrize(
    "keys", [{"reuse": True}, {"cache": {"inputs": "report.sarif", "outputs": []}}], ids=str
)
def test_a_stored_result_gives_the_same_findings(project, keys):
    first = lint(project, eslint(project), **keys).results["steps"]
    again = project.cli("run", "plan.yml", "--resume", "ci-parallel-results")
    assert (again["lint"].keys() & {"reused", "cached"}, again.code) > (set(), 0)
    assert again["all"]["output"] == first["all"]["output"] != []


@pytest.mark.parametrize("keys", [{}, {"quiet": False}])
def test_the_sarif_is_printed_only_if_asked_for(project, keys):
    ran = lint(project, eslint(project), **keys)
    assert ("Unexpected var." in ran.stderr, "physicalLocation" in ran.stderr) == (True, bool(keys))
