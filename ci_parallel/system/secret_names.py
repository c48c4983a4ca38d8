"""Guesses from a variable's name and value whether it is a secret.

A wrong guess is not free: it turns ordinary text into `***`, and an answer that holds it is not
kept for resume. So a name is never enough, and the value must look like a secret too.
"""

import os
import re
from functools import lru_cache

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


def is_plain_word(value: str) -> bool:
    return bool(_PLAIN_WORD.fullmatch(value))


def looks_random(value: str) -> bool:
    """True of a digest too, so it takes another reason to suspect the value."""
    return bool(_GENERATED.search(value[:200]))


def has_secret_name(name: str) -> bool:
    words = _words_of(name)
    return bool(_SECRET_NAME.search(words)) and not _ABOUT_A_SECRET.search(words)


def looks_secret(name: str, value: str) -> bool:
    if len(value) < SHORTEST_GUESSED or is_plain_word(value):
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
