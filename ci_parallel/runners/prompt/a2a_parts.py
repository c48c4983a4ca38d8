"""The parts of an A2A answer, as one string."""

import base64
from itertools import groupby

from msgspec import Struct

from ci_parallel.core.values import Json, to_text
from ci_parallel.system.http.sse import join_chunks


class _File(Struct, frozen=True):
    name: str | None
    media_type: str
    # Set if the part holds only a link to the file.
    url: str | None


def answer_text(answer: Json) -> str:
    """Raises ValueError, KeyError, TypeError or AttributeError if a part cannot be read."""
    holders = answer.get("artifacts") or [answer.get("status", {}).get("message") or answer]
    text = "\n".join(map(parts_text, holders))
    parts = [part for holder in holders for part in holder.get("parts", ())]
    if not text.strip() and not all(
        "text" in part or "data" in part or _file_of(part) for part in parts
    ):
        raise ValueError("the answer is in a kind of part that we do not know")
    return text


def parts_text(holder: Json) -> str:
    """A streamed artifact keeps its chunks as parts, so neighbours of one kind are joined."""
    return "\n".join(
        _file_text(file, list(parts)) if file else join_chunks([_inline(part) for part in parts])
        for file, parts in groupby(holder.get("parts", ()), _file_of)
    )


def _file_of(part: Json) -> _File | None:
    """0.3 keeps a file's fields under `file`, and has other names for them."""
    nested = part.get("file") or {}
    url = part.get("url") or nested.get("uri")
    if not url and "raw" not in part and "bytes" not in nested:
        return None
    media_type = part.get("mediaType") or nested.get("mimeType") or "application/octet-stream"
    return _File(part.get("filename") or nested.get("name"), media_type, url)


def _file_text(file: _File, parts: list[Json]) -> str:
    if file.url:
        return file.url
    encoded = (part["raw"] if "raw" in part else part["file"]["bytes"] for part in parts)
    # Protocol buffers allow either base64 alphabet, with or without padding.
    data = b"".join(base64.urlsafe_b64decode(chunk + "==") for chunk in encoded)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"data:{file.media_type};base64,{base64.b64encode(data).decode()}"


def _inline(part: Json) -> str:
    return to_text(_whole_numbers(part["data"]) if "data" in part else part.get("text") or "")


def _whole_numbers(value: Json) -> Json:
    """Protocol buffers turn 3 into 3.0."""
    if isinstance(value, dict):
        return {name: _whole_numbers(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(inner) for inner in value]
    return (
        int(value)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        else value
    )
