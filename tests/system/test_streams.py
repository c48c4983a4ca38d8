"""However a stream is cut into chunks, what comes of it is the same."""

import base64
import json
from itertools import pairwise
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.runners.kubernetes.streams import Untangler
from ci_parallel.system.capture import MaskWatcher
from ci_parallel.system.command_files import format_pairs, parse_pairs
from ci_parallel.system.jsonio import dumps
from ci_parallel.system.redaction import Secrets, StreamRedactor
from ci_parallel.system.sse import EventParser
from ci_parallel.system.substrings import SubstringSet

CUTS = st.lists(st.integers(0, 200), max_size=30)


def cut(data, points):
    edges = [0, *sorted(point % (len(data) + 1) for point in points), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


def secrets_of(*values):
    secrets = Secrets()
    for value in values:
        secrets.add(value)
    return secrets


@given(
    st.lists(st.text(st.characters(exclude_characters="\r", exclude_categories=["Cs"]))),
    st.sampled_from(["\n", "\r", "\r\n"]),
    CUTS,
)
def test_server_sent_events(payloads, newline, points):
    stream = "".join(
        ": ping\nevent: x\n" + "".join(f"data: {line}\n" for line in one.split("\n")) + "\n"
        for one in payloads
    )
    parser = EventParser()
    chunks = cut(stream[:-1].replace("\n", newline).encode(), points)
    assert [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish() == payloads


@given(
    st.lists(st.text("abé", min_size=1, max_size=5), max_size=3),
    st.text("abé \n", max_size=40),
    CUTS,
)
def test_redaction(values, text, points):
    secrets = secrets_of(*values)
    redactor = StreamRedactor(secrets)
    streamed = b"".join(map(redactor.feed, cut(text.encode(), points))) + redactor.feed(
        b"", final=True
    )
    assert streamed.decode() == secrets.redact(text)
    assert not any(value in streamed.decode() for value in values)


@given(CUTS)
def test_masks(points):
    secrets, data = (
        Secrets(),
        b"x ::add-mask::not-this\n ::add-mask::one%0Atwo-line\r\n::add\n::add-mask::last",
    )
    watcher = MaskWatcher(secrets)
    assert b"".join(map(watcher.feed, cut(data, points))) + watcher.feed(b"", final=True) == data
    assert secrets.redact("not-this one\ntwo-line two-line last") == "not-this *** *** ***"


@given(CUTS)
def test_a_pods_log(points):
    class Streams:
        out = err = b""

        def feed(self, stdout, stderr=b""):
            self.out, self.err = self.out + stdout, self.err + stderr

        def close(self):
            pass

    untangler = Untangler("<t>", streams := Streams())
    for chunk in cut(b"<t>B\nout <<t>Eerr <\n1\n<t>0a=b\n<t>3# hi\n<t", points):
        untangler.feed(chunk)
    untangler.finish()
    assert (streams.out, streams.err, untangler.files) == (
        b"out <1\n<t",
        b"err <\n",
        ["a=b\n", "", "", "# hi\n"],
    )


@given(st.dictionaries(st.from_regex(r"[\w-]+", fullmatch=True), st.text("a=<\n\r EOF")))
def test_no_value_can_forge_another_output(pairs):
    assert parse_pairs(format_pairs(pairs)) == pairs


@given(st.text("a=<\nE"))
def test_any_output_file_is_read_or_refused_with_a_line(text):
    try:
        pairs = parse_pairs(text)
    except ValueError as error:
        assert "line " in str(error)  # noqa: PT017 - either outcome is right
    else:
        assert all(pairs)


SECRET = "pa\"ss/wörd+\\ $x'y"


@pytest.mark.parametrize(
    "encoded",
    [
        json.dumps(SECRET),
        json.dumps(SECRET, ensure_ascii=False).replace("/", "\\/"),
        quote(SECRET, safe=""),
        *(base64.b64encode(f"{user}:{SECRET}!".encode()).decode() for user in ("a", "ab", "abc")),
    ],
)
def test_encodings_of_a_secret(encoded):
    redacted = secrets_of(SECRET).redact(encoded)
    assert "***" in redacted
    assert len(redacted) < 16


def test_which_variables_are_secret():
    secrets = Secrets()
    secrets.names = {"PIN"}
    secrets.add_from(
        {
            "PIN": 1234,
            "MY_TOKEN": "short",
            "db_password": "hunter2222",
            "A_KEY": "aaaabbbb",
            "KEYS": "ccccdddd",
        }
    )
    assert secrets.redact_data({"hunter2222": [1234, True, "short aaaabbbb ccccdddd"]}) == {
        "***": ["***", True, "short *** ccccdddd"]
    }


def test_a_cut_leaves_no_half_of_a_secret():
    secrets = secrets_of("0123456789")
    assert secrets.excerpt("abc 0123456789 def", 8) == "abc ***…"
    assert secrets.excerpt("abc 0123456789 def", 8, from_end=True) == "…*** def"


def test_json_is_always_valid_utf8():
    assert json.loads(dumps(["\ud800", 2**70, "é"]).decode()) == ["?", 2**70, "é"]


@given(
    st.sets(st.text("ab", min_size=1, max_size=12).map(str.encode), min_size=33, max_size=50),
    st.text("abc", max_size=60).map(str.encode),
)
def test_the_index_of_many_strings_finds_what_a_plain_search_finds(members, data):
    strings = SubstringSet()
    for member in members:
        strings.add(member)
    expected = [
        (at, at + len(one))
        for one in members
        for at in range(len(data))
        if data.startswith(one, at)
    ]
    assert sorted(strings.find(data)) == sorted(expected)
    assert strings.occurs_in(data) == bool(expected)
    incomplete = [
        at
        for at in range(len(data))
        for one in members
        if one.startswith(data[at:]) and one != data[at:]
    ]
    assert strings.incomplete_from(data) == min(incomplete, default=len(data))
