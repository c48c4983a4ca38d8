import base64
import hashlib
import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.core.values import dumps
from ci_parallel.system.redaction import Secrets, StreamRedactor, redacted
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


ELLIPSES = ["...", "....", "…", "[12 chars]"]


@st.composite
def shortened_secrets(draw):
    """Draws secrets that overlap a lot, and a text of their slices, ellipses and near misses."""
    values = draw(st.lists(st.text("aB1é.[\\", min_size=8, max_size=90), min_size=1, max_size=3))
    values = [draw(st.sampled_from(["", "ghp_"])) + value for value in values]
    value, at = st.sampled_from(values), st.integers(0, 20)
    pieces = st.one_of(
        st.builds(lambda text, end: text[:end], value, at),
        st.builds(lambda text, start: text[start:], value, at),
        st.builds(lambda text, start, length: text[start:][:length], value, at, at),
    )
    between = st.sampled_from([*ELLIPSES, *ELLIPSES, "", "..", "[12 ch", " ", "\n"])
    return values, "".join(map("".join, draw(st.lists(st.tuples(pieces, between), max_size=8))))


@given(shortened_secrets(), CUTS)
def test_shortened_secrets_are_masked_alike_wherever_a_stream_is_cut(drawn, points):
    values, text = drawn
    secrets, data = secrets_of(*values), text.encode()
    masked = secrets.redact(text)
    for chunks in (cut(data, points), cut(data, range(len(data)))):
        assert b"".join(redacted(chunks, secrets)).decode() == masked
        assert secrets.occur_in(chunks) == (masked != text)
    assert masked == text or secrets.may_be_in(dumps(text))


RANDOM = "Zq81Lm4Xv7Rt2Kp9Wd3Hs6Bn5Yc0Fg1Ja8Ue4Oi7"
JWT_HEADER = "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9"
JWT = f"{JWT_HEADER}.eyJzdWIiOiIxMjMifQ.{RANDOM}"
KEY_HEADER = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC"
PEM = f"-----BEGIN PRIVATE KEY-----\n{KEY_HEADER * 2}\n{RANDOM}\n-----END PRIVATE KEY-----"
SETTINGS = f"DefaultEndpointsProtocol=https;AccountKey={RANDOM}==;EndpointSuffix=example.net"


@pytest.mark.parametrize("ellipsis", ELLIPSES)
@pytest.mark.parametrize(
    ("secret", "text", "masked"),
    [
        (RANDOM, "'Zq81Lm4Xv7Rt|0Fg1Ja8Ue4Oi7'", "'***|***'"),
        (RANDOM, "Zq81Lm| and |Ue4Oi7", "***| and |***"),
        (RANDOM, "'Zq81Lm4Xv7Rt|0Fg1Ja8Ue|", "'***|***|"),
        (f"sk-ant-api03-{RANDOM}", "sk-ant-api03-Zq81Lm|", "***|"),
        (f"sk-ant-api03-{RANDOM}", "'sk-ant-api03|0Fg1Ja8Ue|", "'sk-ant-api03|***|"),
        (f"sk-ant-api03-{RANDOM}", f"|03-{RANDOM}", "|03-***"),
        (f"https://example.com/{RANDOM}", "'https://exam|0Fg1Ja8Ue4Oi7'", "'https://exam|***'"),
        (f"postgres://app:{RANDOM}@db/x", "postgres://app:Zq81Lm4|", "***|"),
        ("a_very_long_0Fg1Ja8Ue4Oi7", "a_very_long|0Fg1Ja8Ue4Oi7", "a_very_long|***"),
        (JWT, "eyJhbGciOiJI|0Fg1Ja8Ue4Oi7", "eyJhbGciOiJI|***"),
        (PEM, "Zq81Lm4X|Ue4Oi7\\n-----END", "***|***\\n-----END"),
        (SETTINGS, "|Ue4Oi7==;EndpointSuffix", "|***;EndpointSuffix"),
        ("correct horse battery staple", "'correct hors|attery staple'", "'***|***'"),
        ("qwhzkrmvbxtplsndjfgcyaeuio", "'qwhzkrmvbxtp|sndjfgcyaeuio'", "'***|***'"),
        ('Zq8&Lm"Xv7Rt2Kp9Wd\\3Hs6', 'Zq8&amp;Lm"X|9Wd\\\\3Hs6', "***|***"),
    ],
)
def test_a_shortened_secret_is_masked(secret, text, masked, ellipsis):
    secrets = Secrets()
    secrets.add(secret, "mine")
    text, masked = text.replace("|", ellipsis), masked.replace("|", ellipsis)
    for known in (secrets, secrets.added_after(0)):
        assert known.redact_data({"a": [text]}) == {"a": [masked]}
        assert known.may_be_in(dumps(text))
    assert secrets.sources_in([text.encode()]) == {"mine"}


@pytest.mark.parametrize(
    ("secret", "text"),
    [
        (RANDOM, "Zq81L...e4Oi7, Zq81Lm4Xv7Rt ... and Xv7Rt2Kp..."),
        (f"sk-ant-api03-{RANDOM}", "sk-ant-... or sk-ant-api03-... or sk-ant-api03…"),
        ("sk-ant-api03-not-a-real-key", "sk-ant-api03-..."),
        (f"ghp_{RANDOM}", "ghp_... or ghp_Zq..."),
        (f"github_pat_{RANDOM}", "github_pat_..."),
        (f"vendor_live_{RANDOM}", "vendor_live_..."),
        (f"AIzaSy{RANDOM}", "AIzaSy..."),
        (f"Bearer {JWT}", f"Bearer ... or Bearer {JWT_HEADER}..."),
        (JWT, f"eyJhbGciOi... or {JWT_HEADER}.eyJzdWIiOi..."),
        (f"https://example.com/v1/{RANDOM}/send", "https://example.com/... or ...v1/send"),
        (json.dumps({"type": "service_account", "key": RANDOM}), '{"type": "service_account"...'),
        (PEM, f"-----BEGIN PRIVATE... MIIEvQIBAD... {KEY_HEADER}... ...PRIVATE KEY-----"),
        (SETTINGS, "DefaultEndpointsProtocol=https;AccountKey=...;EndpointSuffix=example.net"),
        ("sk-1234567890", "The digits are 1234567890, and a key is sk-..."),
        ("password123", "Checking the password..."),
        ("production-db-password", "Deploying to production... ...password accepted"),
    ],
)
def test_text_that_shares_only_what_is_common_with_a_secret_stays(secret, text):
    assert secrets_of(secret).redact(text) == text


def test_progress_is_not_held_back():
    redactor = StreamRedactor(secrets_of(RANDOM))
    chunks = [b".", b".", b".", b".", b" [100%]\n", b"Fetching...", b"done\n"]
    assert list(map(redactor.feed, chunks)) == chunks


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
    masked = secrets_of(SECRET).redact(encoded)
    assert "***" in masked
    assert len(masked) < 16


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
