"""Regular expressions that are compiled on first use, since a run needs only a few of ours."""

import re
from typing import Any, AnyStr, cast

# `re.compile` is `lazy_regex` itself while the command imports PyYAML.
_compile = re.compile


class _Lazy:
    def __init__(self, pattern: Any, flags: int) -> None:
        self._arguments = pattern, flags

    def __getattr__(self, name: str) -> Any:
        value = getattr(_compile(*self._arguments), name)
        setattr(self, name, value)
        return value


def lazy_regex(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """Call its methods. The functions of `re` do not accept it."""
    return cast("re.Pattern[AnyStr]", _Lazy(pattern, flags))
