"""`save_to`: writes a response, unless that would lose the response of a step beside it."""

import hashlib
from collections.abc import Callable

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.files import Files, Provenance
from ci_parallel.core.labels import Excerpt
from ci_parallel.core.merging import exact_bytes_of
from ci_parallel.core.results import Kind, Result


class Saves:
    def __init__(self) -> None:
        # By absolute path: the result that the file was last written from.
        self._latest: dict[str, Result] = {}

    def save(
        self,
        files: Files,
        path: str,
        result: Result,
        is_beside: Callable[[str], bool],
        excerpt: Excerpt,
    ) -> None:
        """`is_beside` is the saving node's own method. Raises StepError."""
        target = files.target(path)
        other = self._latest.get(target)
        if other and is_beside(other.key) and _digest_of(other) != _digest_of(result):
            raise StepError(
                Code.OUTPUT_ERROR,
                f"save_to: {other.key} has already saved other content to {excerpt(path, 200)}; "
                "give each its own file, for example with {{ loop.index }} in the name",
            )
        is_reused = any(inner.is_reused for inner in result.walk())
        files.save(path, exact_bytes_of(result), Provenance(is_reused, _is_reply(result)))
        self._latest[target] = result


def _digest_of(result: Result) -> bytes:
    digest = hashlib.sha256()
    for chunk in exact_bytes_of(result):
        digest.update(chunk)
    return digest.digest()


def _is_reply(result: Result) -> bool:
    if result.kind is Kind.STEPS and result.members:
        return _is_reply(result.last_step)
    return result.kind is Kind.PROMPT or any(map(_is_reply, result.members))
