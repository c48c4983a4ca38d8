"""`round`, as templates see it."""

from collections.abc import Callable, Iterator
from typing import Any

from ci_parallel.core.files import Files
from ci_parallel.core.hints import split_hint
from ci_parallel.core.results import Result
from ci_parallel.core.templates.lookup import Missing, View, missing_key
from ci_parallel.core.templates.views import ResultView
from ci_parallel.core.text import Text
from ci_parallel.core.values import Json

_CHARACTERS_OF_OUTPUT = 8_000
# More is read than is kept, so that masking sees the whole of a secret that the cut runs through.
_BYTES_READ = 256 * 1024
_MOST_JOBS = 20


class RoundView(View):
    def __init__(
        self, index: int, previous: Result | None, files: Files, redact: Callable[[str], str]
    ) -> None:
        self._index = index
        self._previous = previous
        self._files = files
        self._redact = redact
        self.feedback = "\n\n".join(self._feedback())

    def _field(self, name: str | int) -> Any:
        if name == "index":
            return self._index
        if name == "feedback":
            return self.feedback
        if name != "previous":
            raise missing_key(name, ("index", "previous", "feedback"))
        if self._previous is None:
            raise Missing("the first round has no previous one. `| default(…)` gives a fallback")
        return ResultView(self._previous, self._files)

    def _plain(self) -> Json:
        return {name: self._field(name) for name in ("index", "feedback")}

    def _feedback(self) -> Iterator[str]:
        if self._previous is None:
            return
        yield "The previous round failed."
        failures = [one for one in self._previous.failures() if not one.tolerated]
        for result, error, _ in failures[:_MOST_JOBS]:
            # A hint is for the plan's author. An agent might follow it to silence the failure.
            message, _ = split_hint(error.message)
            # By id and not by key, so that the text stays the same if an item moves in its list.
            yield self._redact(f"{result.step_id}: {message}")
            attempt = result.last_attempt if result.is_job else None
            if attempt and (streams := [one for one in (attempt.response, attempt.stderr) if one]):
                yield "Its output ended with:\n" + self._tail_of(streams)

    def _tail_of(self, streams: list[Text]) -> str:
        """If both streams are long, each gets half: either may hold the reason."""
        tails = [self._redact(_end_of(stream)) for stream in streams]
        if len(tails) == 2:
            room = _CHARACTERS_OF_OUTPUT - 1
            tails[1] = tails[1][-max(room // 2, room - len(tails[0])) :]
        return "\n".join(tails)[-_CHARACTERS_OF_OUTPUT:]


def _end_of(text: Text) -> str:
    if isinstance(text, str):
        return text
    return text.slice(max(0, text.size - _BYTES_READ), text.size).decode(errors="replace")
