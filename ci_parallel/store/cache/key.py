"""All that decides what a cached job does, kept in parts so that a miss can say why."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ci_parallel.core.values import Json, listing


def digest_of(value: Json) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class KeyParts(NamedTuple):
    """Each maps a name that a person would know to a digest."""

    files: Mapping[str, str]
    upstream: Mapping[str, str]
    variables: Mapping[str, str]
    settings: Mapping[str, str]

    @property
    def key(self) -> str:
        return digest_of(self)

    def changes_since(self, earlier: "KeyParts") -> str:
        return listing(list(self._changes_since(earlier)), most=3)

    def _changes_since(self, earlier: "KeyParts") -> Iterator[str]:
        forms = ("{}", "{} (which it waits for)", "the variable {}", "{}")
        for form, now, before in zip(forms, self, earlier, strict=True):
            for name in sorted(now.keys() | before.keys()):
                if name not in now or name not in before:
                    yield f"{form.format(name)} is {'new' if name in now else 'gone'}"
                elif now[name] != before[name]:
                    yield f"{form.format(name)} changed"
