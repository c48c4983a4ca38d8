"""Tells text from binary data among the files that git calls binary.

One NUL byte is enough for git, so a UTF-16 script is binary to it, and so is source code with a NUL
in a comment. Both run, and must not get past a review.
"""

import mimetypes
import posixpath
import re
from contextlib import suppress

from ci_parallel.system.files import decode_file

_NOT_TEXT = re.compile(r"[\x01-\x08\x0e-\x1a\x1c-\x1f\x7f\ufffd]")
_MOST_NOT_TEXT = 0.1
_MEDIA_TYPES = ("image/", "audio/", "video/", "font/", "application/pdf", "application/x-tar")
_SOURCE_EXTENSIONS = """
    bash bat c cc cjs cmd cpp cs css dart ex go gradle groovy h hpp html java js json jsx kt kts
    lua mjs php pl ps1 psm1 py r rb rs scala sh sql swift tf toml ts tsx vbs vue xml yaml yml zsh
"""


def is_media(path: str) -> bool:
    """Whether the name is enough to tell, which saves reading a large file."""
    media_type = mimetypes.types_map.get(posixpath.splitext(path)[1].lower(), "")
    return media_type.startswith(_MEDIA_TYPES) and not has_source_name(path)


def has_source_name(path: str) -> bool:
    return posixpath.splitext(path)[1][1:].lower() in _SOURCE_EXTENSIONS.split()


def text_in(data: bytes) -> str | None:
    """Returns None if it is binary. A run of NUL bytes is shown as one `␀`."""
    text = data.decode(errors="replace")
    if b"\0" not in data:
        return text
    with suppress(ValueError):
        decoded = decode_file(data)
        # Without a byte order mark, almost any bytes can be read as UTF-16.
        if data.startswith((b"\xff\xfe", b"\xfe\xff")) or decoded[:100].isascii():
            text = decoded
    others = len(text) - text.count("\0")
    if _NOT_TEXT.subn("", text)[1] >= others * _MOST_NOT_TEXT and text:
        return None
    return re.sub("\0+", "␀", text)
