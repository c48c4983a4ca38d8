"""Text files as people save them."""

import codecs

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without its mark gives itself away: ASCII leaves every other byte zero.
    even, odd = data[:400:2].count(0), data[1:400:2].count(0)
    if abs(even - odd) > len(data[:400]) // 5:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def decode_file(data: bytes) -> str:
    """Raises ValueError where only a guess could tell which 8-bit encoding it is."""
    encoding = encoding_of(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} is not {encoding.removesuffix('-sig').upper()} (it has the byte "
            f"0x{error.object[error.start]:02X}, as in Windows-1252 or Latin-1); "
            "save the file as UTF-8"
        ) from None
