"""The limits on the memory and the time that one evaluation of an expression may take.

An expression runs on the event loop, where no timeout or signal can stop it. The limits catch
accidents, and ordinary expressions that are given hostile values. They are no defence against the
plan's author, who can already write `run:`.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from ci_parallel.core.bounds import MAX_ITEMS, MAX_TEXT_BYTES, MIB

SECONDS = 2.0
SECONDS_PER_ELEMENT = 20e-6
ELEMENT_BYTES = 16
MAX_INTEGER_BITS = 1 << 16

_TOO_SLOW = "it takes too long for an expression; do this work in a `run` step"
_TAKE_A_WIDTH = frozenset({"center", "ljust", "rjust", "zfill", "indent"})


class Allowance:
    """What one evaluation has left. Each method raises ValueError once that is used up."""

    def __init__(self) -> None:
        self._bytes = MAX_TEXT_BYTES
        self._longest_list = 0
        self._started = time.thread_time()
        self._earliest_end = time.monotonic() + SECONDS

    def require(self, size: int) -> None:
        if size > self._bytes:
            raise ValueError(
                f"the result is too large: an expression may add {MAX_TEXT_BYTES // MIB} MiB to "
                "what it reads; do this work in a `run` step"
            )

    def spend(self, size: int) -> None:
        self.require(size)
        self._bytes -= max(size, 0)

    def check_time(self) -> None:
        # The limit is on processor time, so that a busy machine fails nothing. That clock takes a
        # system call to read, and cannot run out before the ordinary one does.
        if time.monotonic() > self._earliest_end:
            seconds = SECONDS + self._longest_list * SECONDS_PER_ELEMENT
            if time.thread_time() - self._started > seconds:
                raise ValueError(_TOO_SLOW)

    def call(
        self,
        name: str,
        subject: object,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        run: Callable[[], Any],
    ) -> Any:
        """Call `run`, which applies the filter, test or method `name` to `subject`."""
        if isinstance(subject, list):
            self._longest_list = max(self._longest_list, min(len(subject), MAX_ITEMS))
        self.check_time()
        with suppress(TypeError, LookupError):  # the call itself explains wrong arguments better
            self._check_call(name, subject, args, kwargs)
        result = run()
        if isinstance(subject, str) and isinstance(result, str) and name != "read":
            self.spend(len(result) - len(subject))
        return result

    def _check_call(
        self, name: str, subject: object, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Reject the few calls in which a value can make it too late to check afterwards."""
        if name == "slice":
            self.require((args[0] if args else kwargs["slices"]) * ELEMENT_BYTES)
        if not isinstance(subject, str):
            return
        if name in _TAKE_A_WIDTH:
            width = args[0] if args else kwargs["width"]
            lines = subject.count("\n") + 1 if name == "indent" else 1
            self.require(lines * (len(width) if isinstance(width, str) else width))
        elif name == "replace":
            named: dict[str, Any] = dict(zip(("old", "new", "count"), args, strict=False), **kwargs)
            times = subject.count(named["old"])
            if named.get("count") is not None and named["count"] >= 0:
                times = min(times, named["count"])
            self.require(times * (len(named["new"]) - len(named["old"])))
        elif (cost := _QUADRATIC_NANOSECONDS.get(name)) and len(subject) * cost(
            subject
        ) > SECONDS * 1e9:
            raise ValueError(_TOO_SLOW)


ALLOWANCE: ContextVar[Allowance] = ContextVar("allowance")


def require_bits(bits: int, most: int = MAX_INTEGER_BITS) -> None:
    if bits > most:
        raise ValueError("the number is too large")


def _longest_word(text: str) -> int:
    return max(map(len, text.split()), default=0)


# These filters take quadratic time on some strings, and cannot be interrupted. Each function gives
# the rough cost of one character.
_QUADRATIC_NANOSECONDS: dict[str, Callable[[str], float]] = {
    "striptags": lambda text: text.count("<") / 50,
    "urlize": lambda text: _longest_word(text) * 10,
    "wordwrap": lambda text: _longest_word(text) / 800,
}
