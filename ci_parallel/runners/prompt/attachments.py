"""`attach`: images and PDFs. A message holds only their paths and digests, until it is sent."""

import base64
import hashlib
import posixpath
import re
from collections.abc import Callable, Sequence

from msgspec import Struct

from ci_parallel.core.errors import TemplateError
from ci_parallel.core.files import Files
from ci_parallel.core.values import Json, describe, to_text

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "application/pdf": re.compile(rb"\s*%PDF-"),
}
_BASE64 = re.compile(r"(?<=base64,)[A-Za-z0-9+/=\\]+|[A-Za-z0-9+/]{200,}=*")


class Attachment(Struct, frozen=True):
    name: str
    media_type: str
    base64: str

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def describe_files(paths: Sequence[Json], files: Files) -> list[Json]:
    """For the request, and so for the log and the fingerprint. Raises StepError."""
    described = []
    for path in map(to_text, paths):
        data = files.read_bytes(path)
        media_type = next((name for name, start in _SIGNATURES.items() if start.match(data)), None)
        if media_type is None:
            raise TemplateError(
                f"attach: {describe(path)} is no PNG, JPEG, GIF, WebP or PDF; "
                "put a text file into the prompt with `| read`"
            )
        described.append({"path": path, "media_type": media_type, "sha256": _digest(data)})
    return described


def with_attachments(
    messages: Sequence[dict[str, Json]],
    files: Files,
    text_part: Callable[[str], Json],
    file_part: Callable[[Attachment], Json],
) -> list[dict[str, Json]]:
    """The messages as an API takes them, given how it writes each part. Raises StepError."""
    written = list(messages)
    for at, message in enumerate(messages):
        if "attachments" in message:
            attached = [file_part(_load(one, files)) for one in message["attachments"]]
            # Models answer better with the files before the question.
            content = [*attached, text_part(message["content"])]
            written[at] = {"role": message["role"], "content": content}
    return written


def without_base64(text: str) -> str:
    """A server's error may quote the request."""
    return _BASE64.sub("…", text)


def _load(described: Json, files: Files) -> Attachment:
    path = described["path"]
    data = files.read_bytes(path)
    if _digest(data) != described["sha256"]:
        raise TemplateError(f"attach: {describe(path)} has changed since it was first attached")
    name = posixpath.basename(path)
    return Attachment(name, described["media_type"], base64.b64encode(data).decode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
