"""Finds the secrets in a text that their shape gives away."""

import re
from collections.abc import Iterator
from functools import cache

from ci_parallel.system.secret_names import SHORTEST_GUESSED, is_plain_word

# By how a token starts: the pattern of the rest.
_TOKENS = {
    b"gh": rb"[pousr]_[A-Za-z0-9]{30,}+",
    b"github_pat_": rb"\w{30,}+",
    b"glpat-": rb"[\w-]{20,}+",
    b"npm_": rb"[A-Za-z0-9]{36}(?!\w)",
    b"pypi-Ag": rb"[\w-]{40,}+",
    b"dckr_pat_": rb"[\w-]{20,}+",
    b"hf_": rb"[A-Za-z0-9]{34}(?!\w)",
    b"hvs.": rb"[\w-]{24,}+",
    b"sk-": rb"(?:(?:ant|proj|svcacct|admin|or)-[\w-]{24,}+|[A-Za-z0-9]{32,}+)",
    b"sk_live_": rb"[A-Za-z0-9]{20,}+",
    b"rk_live_": rb"[A-Za-z0-9]{20,}+",
    b"xox": rb"[abeprs]-\d[A-Za-z0-9-]{16,}+",
    b"AKIA": rb"[A-Z0-9]{16}(?![\w+/])",
    b"AIza": rb"[\w-]{35}(?![\w+/-])",
    b"ya29.": rb"[\w.-]{30,}+",
    # A JSON Web Token.
    b"eyJ": rb"[\w-]{8,200}+\.eyJ[\w-]{4,}+\.[\w-]{16,}+",
}
_QUERY_VALUE = rb"(?=[\w%+/=.~-]{0,64}\d)([\w%+/=.~-]{16,}+)"
# The quotes are escaped where JSON stands within a JSON string.
_JSON_VALUE = rb'\\?": ?\\?"((?:[\w%+/=.~|:!@#-]|\\/){8,}+)\\?"'
_RANDOM_JSON_VALUE = rb'\\?": ?\\?"(?=[^"]{0,64}\d)((?:[\w%+/=.~|:!@#-]|\\/){16,}+)\\?"'


def _after(*starts: bytes) -> bytes:
    """Looks back, so that a pattern can begin with the one literal that they all end in."""
    return b"(?:%b)" % b"|".join(b"(?<=%b)" % start for start in starts)


# By a literal that stands before the secret: the pattern of the rest, with the secret as its group.
_AFTER_A_LABEL = [
    (b"hooks.slack.com/", rb"(?:services|workflows|triggers)/([\w/]{20,}+)"),
    (b"/api/webhooks/", rb"\d+/([\w-]{30,}+)"),
    (b"uthorization: ", rb"(?:Bearer|Basic|token) " + _QUERY_VALUE),
    (b"sig=", _after(b"[?&;]sig=", b"u0026sig=") + _QUERY_VALUE),
    (b"ignature=", _after(b"[?&;-][Ss]ignature=", b"u0026[Ss]ignature=") + _QUERY_VALUE),
    (b"oken=", _after(b"[?&]token=", b"access_token=", b"Security-Token=") + _QUERY_VALUE),
    (b"key=", _after(b"[?&]api_key=", b"[?&]apikey=") + _QUERY_VALUE),
    (
        b"oken",
        _after(
            *(b'"access_token', b'"refresh_token', b'"id_token', b'"client_token'),
            *(b'"accessToken', b'"refreshToken', b'"idToken', b'"SessionToken'),
        )
        + _JSON_VALUE,
    ),
    (b'"client_secret', _JSON_VALUE),
    (b'"SecretAccessKey', _JSON_VALUE),
    (b'"token', _RANDOM_JSON_VALUE),
    (b'"password', _RANDOM_JSON_VALUE),
    (b'"api_key', _RANDOM_JSON_VALUE),
]
_LITERAL_BYTES = bytes(set(b"".join([*_TOKENS, *(label for label, _ in _AFTER_A_LABEL)])))
# Neither a port before a query nor an image's tag before its digest is a password. One with an
# unescaped slash must have a digit or a capital, to tell it from `host:port/path@version`.
_URL_PASSWORD = re.compile(
    rb"://[\w.%+~-]{0,200}+:(?!\d+[?#])([^\s/\\\"'`<>{}]{4,500}"
    rb"|(?!(?:\d*|port|PORT)/)(?=[^\s@]{0,200}[\dA-Z])[^\s@,\\\"'`<>{}]{8,200}+(?<!/))"
    rb"@(?!sha\d+:)[\w\[]"
)
# In a query it ends at `&`, and elsewhere at `;`.
_PASSWORD = (
    rb"""((?:(?<=[?&]password=)|(?<=[?&]pwd=))[^\s&\\"'`<>{}]{4,200}+"""
    rb"""|[^\s;=\\"'`<>{}][^\s;\\"'`<>]{3,200}+"""
    rb"""|'[^'\s][^'\n]{3,200}'|"[^"\s][^"\n]{3,200}"|\{[^{}\n]{4,200}\}(?=;|$))"""
)
# The shell's `PWD` is a directory.
_PASSWORD_LABELS = {b"password=": _PASSWORD, b"pwd=": rb"(?!['\"]?/)" + _PASSWORD}
# A string literal, a text with no digit, or a name such as `args.db2` or `read_v2(`.
_CODE = re.compile(r"""["'{]|\D*$|[a-z_][a-z\d]*[_.(\[][a-z_"')]""")
PEM_START = b"-----BEGIN "
_BREAK = rb"(?:\s|\\+[rn])++"
_PRIVATE_KEY = re.compile(
    rb"%b[A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:%b[\w-]+: [^\n\\]*)*+(?=%b[\w+/]{40})"
    rb"((?:%b[A-Za-z0-9+/=]++(?=[\s\\-]))++)" % (PEM_START, _BREAK, _BREAK, _BREAK)
)
# What may stand right before a token, though it ends in a letter or a digit.
_ESCAPE = re.compile(rb"(?:\\[nrt]|\[[\d;]*m|%[0-9A-F]{2})\Z")
_PLACEHOLDER = re.compile(
    r"(?i:example|xxxx|your[_-]|placeholder|redacted)|\.\.\.|\*\*\*|0{12}"
    r"|^(?:\$[(A-Za-z_]|%[s(]|\[)|^[A-Z]+(?:_[A-Z]+)+$"
)
_SAMPLE_PASSWORD = re.compile(
    r"(?=.*(?:pass|secret|test|pw|token))[a-z_.-]+\d{0,4}|[\d.]+", re.IGNORECASE
)


def shapes_in(data: bytes, *, is_variable: bool = False, is_whole: bool = True) -> dict[str, str]:
    """Each secret, with what a message calls its shape.

    Unless the data `is_whole`, what reaches its end may go on, and so is left out.
    A variable is no documentation, so a password in one need not look random.
    """
    # One pass that spares the search for each literal with a character that the data lacks.
    absent = frozenset(_LITERAL_BYTES.translate(None, data))
    found = {
        "a token with a well-known prefix": _tokens(data, absent, is_whole),
        "a labelled token or signature": _labelled(data, absent, is_whole),
        "a URL's password": _url_passwords(data, is_variable),
        "a labelled password": _labelled_passwords(data, is_variable, is_whole),
        "a private key": _lines_of_private_keys(data),
    }
    return {
        text: shape
        for shape, texts in found.items()
        for text in texts
        if not is_plain_word(text) and not _PLACEHOLDER.search(text)
    }


@cache
def _compiled(literal: bytes, rest: bytes) -> re.Pattern[bytes]:
    return re.compile(re.escape(literal) + rest)


def _matches(literal: bytes, rest: bytes, data: bytes, is_whole: bool) -> list[re.Match[bytes]]:
    matches = _compiled(literal, rest).finditer(data)
    return [match for match in matches if is_whole or match.end() < len(data)]


def _tokens(data: bytes, absent: frozenset[int], is_whole: bool) -> Iterator[str]:
    for start, rest in _TOKENS.items():
        if absent.isdisjoint(start) and start in data:
            for match in _matches(start, rest, data, is_whole):
                before = data[max(0, match.start() - 16) : match.start()]
                if not before[-1:].isalnum() or _ESCAPE.search(before):
                    yield match[0].decode()


def _labelled(data: bytes, absent: frozenset[int], is_whole: bool) -> Iterator[str]:
    for label, rest in _AFTER_A_LABEL:
        if absent.isdisjoint(label) and label in data:
            for match in _matches(label, rest, data, is_whole):
                yield match[1].decode().replace("\\/", "/")


def _url_passwords(data: bytes, is_variable: bool) -> Iterator[str]:
    for match in _URL_PASSWORD.finditer(data) if b"@" in data and b"://" in data else ():
        password = match[1].decode(errors="surrogateescape")
        is_sample = not is_variable and _SAMPLE_PASSWORD.fullmatch(password)
        if not (is_sample or is_plain_word(password) or _PLACEHOLDER.search(password)):
            # A short one would turn up in other text too.
            yield password if len(password) >= SHORTEST_GUESSED else f":{password}@"


def _labelled_passwords(data: bytes, is_variable: bool, is_whole: bool) -> Iterator[str]:
    """As in a connection string. Source code has the same label, before a name or a call."""
    lowered = data.lower() if b"=" in data else b""
    for label, rest in _PASSWORD_LABELS.items():
        for match in _matches(label, rest, lowered, is_whole) if label in lowered else ():
            written = data[match.start(1) : match.end(1)].decode(errors="surrogateescape")
            password = written[1:-1] if written[0] in "'\"{" else written.rstrip(",.)")
            is_setting = is_variable and b"\n" not in data and data.find(b"(", 0, match.start()) < 0
            if not is_setting and (_CODE.match(written) or _SAMPLE_PASSWORD.fullmatch(password)):
                continue
            if len(password) >= SHORTEST_GUESSED:
                yield password
            elif is_setting and not (is_plain_word(password) or _PLACEHOLDER.search(password)):
                yield data[match.start() : match.end()].decode(errors="surrogateescape")


def _lines_of_private_keys(data: bytes) -> Iterator[str]:
    for match in _PRIVATE_KEY.finditer(data) if b"-" in data and PEM_START in data else ():
        lines = re.split(_BREAK, match[1])
        yield from (line.decode() for line in lines if len(line) >= SHORTEST_GUESSED)
