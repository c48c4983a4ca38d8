"""Reads the test cases of a JUnit report, in the shapes that the common tools write."""

import codecs
import json
import math
import re
from contextlib import suppress
from xml.parsers import expat

from msgspec import Struct, field

from ci_parallel.core.attempts import Case, CasePart
from ci_parallel.core.structs import replace
from ci_parallel.core.text import printable
from ci_parallel.system.tasks import CheckStop

MOST_CASES = 200_000
_MOST_PARTS = 20
_DEEPEST = 100
_LONGEST_SECONDS = 1e7

_SUITES = ("testsuites", "testsuite")
_FAILURES = ("failure", "error")
# Surefire's elements for the earlier attempts of a case that passed in the end, or never did.
_FLAKES = ("flakyFailure", "flakyError")
_RERUNS = ("rerunFailure", "rerunError")
_OUTPUTS = ("system-out", "system-err")
_PARTS = (*_FAILURES, *_FLAKES, *_RERUNS, *_OUTPUTS, "skipped")

_DECLARED_ENCODING = re.compile(rb"<\?xml[^>]{0,50}encoding=[\"']([\w.-]+)")
# XML allows no control character, not even as a reference, but tools write them all the same.
# pytest spells the start of a colour code as `#x1B`.
_ESCAPE = re.compile(r"(?:&#(?:27|x0*1[bB]);|#x1B)(?=\[)")
_REFERENCE = re.compile(r"&#(?:x([0-9a-fA-F]{1,8})|([0-9]{1,10}));")
_NOT_IN_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")


class ParsedCase(Struct, frozen=True):
    case: Case
    # The name of the suite around it. Some tools put the test's file there.
    suite: str


def parse_report(data: bytes, check_stop: CheckStop) -> list[ParsedCase]:
    """Blocks. Raises ValueError with the reason if the data is no JUnit report."""
    collector, parser = _Collector(check_stop), expat.ParserCreate()
    parser.buffer_text = True
    parser.StartDoctypeDeclHandler = _reject_doctype
    parser.StartElementHandler = collector.start
    parser.EndElementHandler = collector.end
    parser.CharacterDataHandler = collector.add_text
    text = _as_legal_text(data).lstrip()
    if not text:
        raise ValueError("it is empty")
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        raise ValueError(f"it is not valid XML: {error}") from None
    return collector.all_cases()


def _reject_doctype(*declaration: object) -> None:
    """A DOCTYPE could declare entities that expand without end, or that name other files."""
    raise ValueError("it has a DOCTYPE, which no JUnit report needs")


def _as_legal_text(data: bytes) -> str:
    encoding: str = json.detect_encoding(data)
    if declared := _DECLARED_ENCODING.match(data):
        with suppress(LookupError):
            # A declaration that can be read as ASCII is not in UTF-16, whatever it says.
            name = codecs.lookup(declared[1].decode()).name
            encoding = name if name.startswith(("iso", "cp")) else encoding
    text = _ESCAPE.sub("\x1b", data.decode(encoding, errors="replace"))
    return _NOT_IN_XML.sub("\ufffd", printable(_REFERENCE.sub(_if_legal, text)))


def _if_legal(reference: re.Match[str]) -> str:
    code = int(reference[1], 16) if reference[1] else int(reference[2])
    is_text = code in (9, 10, 13) or 0x20 <= code < 0xD800 or 0xE000 <= code < 0xFFFE
    return reference[0] if is_text or 0x10000 <= code <= 0x10FFFF else ""


class _Element(Struct):
    """An element that has started and not yet ended."""

    tag: str
    attributes: dict[str, str]
    # The name and the file of the innermost suite that gives each.
    suite: str = ""
    file: str | None = None
    # For a part of a case, and for each element within one: the part's text.
    texts: list[str] | None = None
    parts: list[CasePart] = field(default_factory=list)


class _Collector:
    def __init__(self, check_stop: CheckStop) -> None:
        self._check_stop = check_stop
        self._open: list[_Element] = []
        self._cases: list[ParsedCase] = []
        # The name of a suite whose totals say that something has failed.
        self._failed_suite: str | None = None

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._check_stop()
        if not self._open and tag not in _SUITES:
            raise ValueError("it starts with neither <testsuites> nor <testsuite>")
        if len(self._open) == _DEEPEST:
            raise ValueError(f"its elements are nested more than {_DEEPEST} deep")
        outer = self._open[-1] if self._open else _Element("", {})
        element = _Element(tag, attributes, outer.suite, attributes.get("file") or outer.file)
        element.texts = outer.texts
        if tag in _SUITES:
            element.suite = attributes.get("name", "")
            if any(_number(attributes.get(total, "")) for total in ("failures", "errors")):
                self._failed_suite = element.suite
        elif tag in _PARTS and outer.texts is None:
            element.texts = []
        self._open.append(element)

    def add_text(self, text: str) -> None:
        if (texts := self._open[-1].texts) is not None:
            texts.append(text)

    def end(self, tag: str) -> None:
        element = self._open.pop()
        attributes = element.attributes
        if tag == "testcase":
            # pytest leaves an entry with only a time for the test during which it was stopped.
            if element.parts or attributes.keys() - {"time"}:
                self._add(_case_of(element), element.suite)
        elif element.texts is not None and (outer := self._open[-1]).texts is None:
            kind, message = attributes.get("type", ""), attributes.get("message", "")
            part = CasePart(tag, kind, message, "".join(element.texts).strip())
            if outer.tag == "testcase":
                # There is always room for the failure that decides the verdict.
                is_verdict = tag in _FAILURES and not _has_failure(outer.parts)
                if is_verdict or len(outer.parts) < _MOST_PARTS:
                    outer.parts.append(part)
            elif tag in _FAILURES:
                self._add(Case(outer.suite, "the suite", file=outer.file, parts=(part,)), "")

    def all_cases(self) -> list[ParsedCase]:
        """Adds a failure that only the totals show, such as a file that could not be loaded."""
        tags = {part.tag for parsed in self._cases for part in parsed.case.parts}
        if self._failed_suite is not None and tags.isdisjoint((*_FAILURES, *_FLAKES)):
            part = CasePart("error", message="the report counts a failure that is in no test case")
            self._add(Case(self._failed_suite, "the suite", parts=(part,)), "")
        return self._cases

    def _add(self, case: Case, suite: str) -> None:
        if self._cases and _is_teardown_of(case, last := self._cases[-1].case):
            parts = (*last.parts, *case.parts)[: _MOST_PARTS + 1]
            self._cases[-1] = ParsedCase(replace(last, parts=parts), suite)
            return
        if len(self._cases) == MOST_CASES:
            raise ValueError(f"it has more than {MOST_CASES:,} test cases")
        self._cases.append(ParsedCase(case, suite))


def _is_teardown_of(case: Case, last: Case) -> bool:
    """pytest lists a failed test a second time if its teardown fails too."""
    tags = [each.failure and each.failure.tag for each in (last, case)]
    return tags == ["failure", "error"] and case.title == last.title


def _has_failure(parts: list[CasePart]) -> bool:
    return any(part.tag in _FAILURES for part in parts)


def _case_of(element: _Element) -> Case:
    attributes = element.attributes
    case = Case(
        classname=attributes.get("classname", element.suite),
        name=attributes.get("name", ""),
        duration_ms=round(_number(attributes.get("time", "")) * 1000),
        file=element.file,
        line=int(_number(attributes.get("line", ""))) or None,
    )
    keeps_output = _has_failure(element.parts)
    parts = (part for part in element.parts if keeps_output or part.tag not in _OUTPUTS)
    return replace(case, parts=tuple(parts))


def _number(text: str) -> float:
    """Reads `1.5`, `1,5` and `1,234.5`. Anything else, or an absurd number, is 0."""
    with suppress(ValueError):
        number = float(text.replace(",", "" if "." in text else "."))
        if math.isfinite(number) and 0 <= number < _LONGEST_SECONDS:
            return number
    return 0
