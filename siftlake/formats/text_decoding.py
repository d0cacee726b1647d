"""Decodes the text files that users supply."""

# Unicode, and the code pages in which Windows and Excel save plain text.
ENCODINGS = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32",
    "cp874", "cp932", "cp949", "big5", "gb18030", *(f"cp{number}" for number in range(1250, 1259)),
)  # fmt: skip


def decode_text(content: bytes) -> str:
    """Return `content` as text without a byte order mark. Raise ValueError if it is not text in any of ENCODINGS."""
    import chardet  # most commands read no text

    encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError("it is not a text file")
    return content.decode(encoding)
