import base64
import hashlib
import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.system.redaction import Secrets, StreamRedactor
from tests.support.chunks import CUTS, cut


def secrets_of(*values):
    secrets = Secrets()
    for value in values:
        secrets.add(value)
    return secrets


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
            "API_KEY": "aaaa-bbbb",
            "KEYS": "ccccdddd",
        }
    )
    assert secrets.redact_data({"hunter2222": [1234, True, "short aaaa-bbbb ccccdddd"]}) == {
        "***": ["***", True, "short *** ccccdddd"]
    }


def test_a_cut_leaves_no_half_of_a_secret():
    secrets = secrets_of("0123456789")
    assert secrets.excerpt("abc 0123456789 def", 8) == "abc ***…"
    assert secrets.excerpt("abc 0123456789 def", 8, from_end=True) == "…*** def"


TOKEN = "github_pat_" + hashlib.sha512(b"token").hexdigest()[:82]


@given(
    st.integers(0, 120),
    st.sampled_from([60, 64, 76]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 90),
)
def test_wrapped_base64_is_masked_wherever_the_lines_break(prefix, width, line_break, chunk_size):
    secrets = secrets_of(TOKEN)
    encoded = base64.b64encode(b"u" * prefix + TOKEN.encode()).decode()
    text = "".join(encoded[at : at + width] + line_break for at in range(0, len(encoded), width))
    redactor = StreamRedactor(secrets)
    chunks = cut(text.encode(), range(0, len(text), chunk_size))
    streamed = b"".join([*map(redactor.feed, chunks), redactor.feed(b"", final=True)]).decode()

    assert streamed == secrets.redact(text)
    assert "".join(streamed.split()) == secrets.redact(encoded)
    assert secrets.may_be_in(json.dumps(text).encode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_secret_is_found_in_wide_text_wherever_it_is_cut(encoding):
    secret = "hunter2" * 30
    data, secrets = f"is {secret}.".encode(encoding), secrets_of(secret)
    assert all(secrets.occur_in([data[:at], data[at:]]) for at in range(0, len(data), 7))
