"""Tells a secret by its name or its shape, and finds the parts that give one away.

A wrong guess is not free: it turns ordinary text into `***`, and an answer that holds it is not
kept for resume. So a name is never enough, and the value must look like a secret too.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from urllib.parse import unquote

from ci_parallel.core.text import to_bytes
from ci_parallel.core.values import Json

SHORTEST_GUESSED = 8

_WORD_BREAK = re.compile(r"[^A-Za-z0-9]+|(?<=[a-z])(?=[A-Z])")
_SECRET_NAME = re.compile(
    r"TOKEN(?!S|IZ)|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|WEBHOOK|CONNECTION_?STRING"
    r"|(API|ACCESS|ACCOUNT|AUTH|DEPLOY|ENCRYPTION|GPG|LICEN[CS]E|MASTER|PRIVATE|SIGNING|SSH)_?KEY"
    r"|((?<!BY)(?<!COM)PASS|(^|_)(PAT|PW|DSN|AUTH|AUTHORIZATION|COOKIE|CREDS)|._PWD)(_\d+)?$"
)
# These say where a secret is or what it is called, or they hold a position in a list.
_ABOUT_A_SECRET = re.compile(
    r"_(FILE|PATH|DIR|NAME|ARN|TYPE|HELPER|STORE|USER|USERNAME)$"
    r"|^(?!.*WEBHOOK).*TOKEN_(REQUEST_)?(URL|URI|ENDPOINT)$|(PAGE|NEXT|CONTINUATION)_TOKEN$"
)
# These are mostly settings, but `AUTH_TOKEN_HEADER` can hold the token itself.
_SETTING = re.compile(
    r"_(EVENT|CHANNEL|ENCODING|LIMIT|HEADER|PROVIDER|BACKEND|MANAGER|ENGINE|SOURCE|PATH|FILE|DIR"
    r"|NAME|TYPE|KIND|MODE|METHOD|FORMAT|ALGORITHM|ALG|MODEL|VERSION|REGION|PROJECT|NAMESPACE"
    r"|PREFIX|SUFFIX|PATTERN|REGEX|POLICY|SCOPE|ISSUER|AUDIENCE|TTL|TIMEOUT|EXPIRY|EXPIRES_(IN|AT)"
    r"|LIFETIME|INTERVAL|SECOND|LENGTH|SIZE|COUNT|BUDGET|HOST|PORT|BRANCH|FIELD|ENV_VAR|LABEL)S?$"
)
_SOME_KEY = re.compile(r"^(?!.*(CACHE|PUBLIC|PUBLISHABLE|HOST)).*_KEY$")
# Commit ids, digests and UUIDs have letters of only one case.
_RANDOM = re.compile(r"(?=[^\W_]*[a-z])(?=[^\W_]*[A-Z])(?=[^\W_]*\d)(?<![^\W_])[^\W_]{16}")
_GENERATED = re.compile(
    # Letters and digits take turns, or go on for longer than a word, or make a UUID.
    r"(?<![^\W_])(?=[^\W_]{8})[^\W_]*?\d[A-Za-z]++\d|(?=[A-Za-z]{0,15}\d)[^\W_]{16}|[^\W_]{24}"
    r"|[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-"
)
_PLAIN_WORD = re.compile(r"[A-Z]?[a-z]{1,12}|[A-Z]{1,12}")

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

_PATH_AND_QUERY = re.compile(r"://[^/?#\s]*+([^\s\"']+)")
# An `=` at the end of a piece is the padding of base64.
_NAMED_PIECE = re.compile(r"(?:([\w.-]+)=(?=[^=]))?(.*)")

_URL_OR_JSON = re.compile(r'://|^[{\[]\s*["{]')
_LINES_OR_SETTINGS = re.compile(r"\n|^[A-Za-z ]{3,}=[^;]+;[A-Za-z ]{3,}=")
_SHORTEST_RANDOM_SETTING = 16
# Such as `sk-ant-api03-`, `github_pat_` or `Bearer `.
_LEADING_WORDS = re.compile(r"(?:(?:[A-Z]?[a-z]{1,12}|[A-Z]{1,12})\d{0,2}[-_. ]){0,3}")
# These look random, but many secrets start with them, and so manuals show them.
_COMMON_START = re.compile(
    r"AIzaSy|A[KS]IA|ATATT3xFfGF0|AgEIcHlwaS5vcmc|a0A\w{5}"
    # A JSON Web Token up to its signature, and other JSON in base64.
    r"|eyJ[\w-]+\.eyJ[\w-]+\.|eyJ.{13}"
    # The headers of RSA, OpenSSH, EC and Ed25519 keys, and PEM's own header in base64.
    r"|(?:MII|b3BlbnNzaC1r).{,61}|MIG.{45}|MHcCAQEEI|MC4CAQAw.{13}|LS0tLS1CRUdJTi.{,38}"
)


def is_plain_word(value: str) -> bool:
    return bool(_PLAIN_WORD.fullmatch(value))


def looks_random(value: str) -> bool:
    """Whether a value looks generated. A digest does too, so this alone proves no secret."""
    return bool(_GENERATED.search(value[:200]))


def has_secret_name(name: str) -> bool:
    words = _words_of(name)
    return bool(_SECRET_NAME.search(words)) and not _ABOUT_A_SECRET.search(words)


def looks_secret(name: str, value: str) -> bool:
    """Guesses from a variable's name and value whether it is a secret."""
    if len(value) < SHORTEST_GUESSED or is_plain_word(value):
        return False
    # Docker's official images, Python's too, name a public key by its fingerprint in this way.
    if name == "GPG_KEY" and re.fullmatch("[0-9A-F]{40}", value):
        return False
    if has_secret_name(name):
        if _SETTING.search(_words_of(name)) and not looks_random(value):
            return False
        return not (value.startswith("/") and os.path.exists(value))
    return bool(_SOME_KEY.match(_words_of(name)) and _RANDOM.search(value[:200]))


@lru_cache(maxsize=1024)
def _words_of(name: str) -> str:
    """`apiKey` and `api-key` both become `API_KEY`."""
    return _WORD_BREAK.sub("_", name).upper()


def _after(*starts: bytes) -> bytes:
    """Returns a look-behind for any of `starts`, so that a pattern can begin at their end."""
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
# A password in a query ends at `&`, and elsewhere at `;`.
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
    """Finds the secrets that their shape gives away. Returns each with the name of its shape.

    Unless the data `is_whole`, a match that reaches its end may go on, and so is left out.
    If the data `is_variable`, it is not documentation, so a password in it need not look random.
    """
    # There is no need to search for a literal that has a character that the data lacks.
    absent = frozenset(_LITERAL_BYTES.translate(None, data))
    by_shape = {
        "a token with a well-known prefix": _tokens(data, absent, is_whole),
        "a labelled token or signature": _labelled(data, absent, is_whole),
        "a URL's password": _url_passwords(data, is_variable),
        "a labelled password": _labelled_passwords(data, is_variable, is_whole),
        "a private key": _lines_of_private_keys(data),
    }
    return {
        text: shape
        for shape, texts in by_shape.items()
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
    """Finds `password=…` as in a connection string, but not as in source code."""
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


def parts_of(secret: str) -> Iterator[str]:
    """Yields the parts of a known secret that give it away when they are printed alone.

    A host, a user or a region is left out, since ordinary text has those too.
    """
    if secret.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            yield from _values_in(json.loads(secret), "")
            return
    if "://" in secret or "=" in secret.rstrip("="):
        for part in (*shapes_in(to_bytes(secret), is_variable=True), *_pieces_of_urls(secret)):
            yield from (part, unquote(part))


def private_parts(secret: str) -> Iterator[str]:
    """Yields the stretches of a secret that ordinary text has no reason to share with it.

    A URL or JSON has none, since what `parts_of` finds in it is a secret of its own.
    """
    if _URL_OR_JSON.search(secret):
        return
    if not _LINES_OR_SETTINGS.search(secret):
        yield _without_common_start(secret)
        return
    for piece in re.split(r"[\s;]+", secret):
        value = _NAMED_PIECE.findall(piece)[0][1].strip("\"',")
        if len(value) >= _SHORTEST_RANDOM_SETTING and looks_random(value):
            yield _without_common_start(value)


def _without_common_start(secret: str) -> str:
    rest = _LEADING_WORDS.sub("", secret, count=1)
    # The words of a passphrase are the secret, but those of a dummy key are still a prefix.
    if not (looks_random(rest) or secret.startswith(("sk-", "sk_", "github_pat_"))):
        return secret
    common = _COMMON_START.match(rest)
    return rest[common.end() :] if common else rest


def _pieces_of_urls(text: str) -> Iterator[str]:
    for path_and_query in _PATH_AND_QUERY.findall(text):
        for piece in re.split(r"[/?&#;]", path_and_query):
            name, value = _NAMED_PIECE.findall(piece)[0]
            if looks_random(value) or looks_secret(name, value):
                yield value


def _values_in(data: Json, name: str) -> Iterator[str]:
    if isinstance(data, dict):
        for key, value in data.items():
            yield from _values_in(value, key)
    elif isinstance(data, list):
        for value in data:
            yield from _values_in(value, name)
    elif isinstance(data, str):
        if looks_secret(name, data) or ("://" not in data and looks_random(data)):
            yield data
        else:
            yield from parts_of(data)
