"""The header of a JPEG without metadata. Pillow's parser takes half as long as decoding a small image does."""

import struct

START_OF_IMAGE = b"\xff\xd8"
BASELINE_FRAME, START_OF_SCAN = 0xFFC0, 0xFFDA
TABLE_MARKERS = (0xFFE0, 0xFFDB, 0xFFC4, 0xFFDD)  # JFIF, quantization and Huffman tables, and the restart interval


def read_plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Return the width and height if `data` is a baseline grey or colour JPEG with no metadata, and otherwise None."""
    size = None
    offset = len(START_OF_IMAGE)
    while data.startswith(START_OF_IMAGE) and offset + 10 <= len(data):
        marker, length, _, height, width, component_count = struct.unpack_from(">HHBHHB", data, offset)
        if marker == START_OF_SCAN:
            return size
        if marker == BASELINE_FRAME and component_count in (1, 3) and width and height and not size:
            size = width, height
        elif marker not in TABLE_MARKERS:
            break
        offset += 2 + length
    return None
