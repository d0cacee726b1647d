"""Recognises, from its markers alone, a JPEG that nvJPEG decodes to the same image as `decode_image`.

Pillow's parser holds the GIL for longer than a GPU needs to embed the image, so it is used only to read an orientation.
"""

import struct
from dataclasses import dataclass

from siftlake.media.image import read_format_and_orientation, translate_decoder_errors

START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
BASELINE_FRAME, HUFFMAN_TABLES, START_OF_SCAN, APP1, APP14 = 0xC0, 0xC4, 0xDA, 0xE1, 0xEE
ADOBE_YCBCR_TRANSFORM = b"\x01"
# The component ids and sampling factors of grey, 4:4:4, 4:2:2 and 4:2:0.
SUPPORTED_COMPONENTS = {
    (b"\x01", b"\x11"),
    *((b"\x01\x02\x03", luma + b"\x11\x11") for luma in (b"\x11", b"\x21", b"\x22")),
}


@dataclass(slots=True)
class EncodedJpeg:
    """A baseline JPEG file that an engine decodes on its device."""

    data: bytes
    height: int  # as stored, before `orientation` is applied
    width: int
    orientation: int
    error: str | None = None  # set by the engine if no decoder accepts `data`; its embedding is then meaningless


def parse_baseline_jpeg(data: bytes) -> EncodedJpeg | None:
    """Return `data` with its dimensions if it is a complete baseline JPEG in grey or YCbCr, and otherwise None."""
    if not (data.startswith(START_OF_IMAGE) and data.rstrip(b"\0").endswith(END_OF_IMAGE)):
        return None
    segments = _read_header_segments(data)
    if not segments.keys() >= {BASELINE_FRAME, HUFFMAN_TABLES, START_OF_SCAN}:
        return None
    frame = segments[BASELINE_FRAME]
    if (frame[6::3], frame[7::3]) not in SUPPORTED_COMPONENTS:
        return None
    if APP14 in segments and segments[APP14][11:12] != ADOBE_YCBCR_TRANSFORM:
        return None
    height, width = struct.unpack_from(">HH", frame, 1)
    if APP1 not in segments:  # EXIF or XMP
        return EncodedJpeg(data, height, width, 1)
    with translate_decoder_errors():
        return EncodedJpeg(data, height, width, read_format_and_orientation(data)[1])


def _read_header_segments(data: bytes) -> dict[int, bytes]:
    """Return the payload of each marker up to the first scan, or up to the first byte that is not a marker."""
    segments: dict[int, bytes] = {}
    offset = len(START_OF_IMAGE)
    while START_OF_SCAN not in segments and offset + 4 <= len(data):
        prefix, marker, length = struct.unpack_from(">BBH", data, offset)
        if prefix != 0xFF or marker == 0xFF:
            break
        segments[marker] = data[offset + 4 : offset + 2 + length]
        offset += 2 + length
    return segments
