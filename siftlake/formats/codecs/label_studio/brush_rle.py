"""Label Studio's brush masks: the bytes of an RGBA image, run-length encoded in a bit stream.

The header has the byte count (32 bits), the bits per value minus one (5 bits), and four field widths for run lengths,
each minus one (4 bits each). A run has a flag for "one repeated value" (1 bit), the index of its field width (2 bits),
its length minus one, and its value or values.
"""

import numpy as np

from siftlake.arrays import Mask
from siftlake.formats.annotations import geometry

LENGTH_FIELD_WIDTHS = (3, 4, 8, 16)
MAX_RUN_LENGTH = 2 ** LENGTH_FIELD_WIDTHS[-1]
CHANNEL_COUNT = 4
MIN_FOREGROUND_ALPHA = 128  # strokes have soft edges


def decode_brush(rle: list[int], width: int, height: int) -> Mask:
    """Return the boolean mask (height, width). Raise ValueError if `rle` is truncated or of another size."""
    pixels = geometry.create_empty_mask(width, height).ravel()
    bits = "".join(f"{byte:08b}" for byte in bytes(rle))
    bit_offset = 0

    def read_bits(bit_count: int) -> int:
        nonlocal bit_offset
        bit_offset += bit_count
        return int(bits[bit_offset - bit_count : bit_offset], 2)

    byte_count = read_bits(32)
    value_width = read_bits(5) + 1
    length_field_widths = [read_bits(4) + 1 for _ in range(4)]
    if byte_count != CHANNEL_COUNT * len(pixels):
        raise ValueError("the stroke has another size")
    byte_offset = 0
    while byte_offset < byte_count:
        is_repeated = read_bits(1)
        run_length = read_bits(length_field_widths[read_bits(2)]) + 1
        for repeat_count in [run_length] if is_repeated else [1] * run_length:
            # The pixels whose alpha byte, which is their last, has this value.
            pixel_range = slice(byte_offset // CHANNEL_COUNT, (byte_offset + repeat_count) // CHANNEL_COUNT)
            pixels[pixel_range] = read_bits(value_width) >= MIN_FOREGROUND_ALPHA
            byte_offset += repeat_count
    return pixels.reshape(height, width)


def encode_brush(pixels: Mask) -> list[int]:
    """Return the bytes of the bit stream for the boolean mask `pixels` (height, width)."""
    bit_fields = [f"{CHANNEL_COUNT * pixels.size:032b}{7:05b}", *(f"{width - 1:04b}" for width in LENGTH_FIELD_WIDTHS)]
    for run_index, pixel_count in enumerate(geometry.encode_runs(pixels)):
        value = 255 if run_index % 2 else 0
        byte_count = CHANNEL_COUNT * pixel_count
        for byte_offset in range(0, byte_count, MAX_RUN_LENGTH):
            run_length = min(byte_count - byte_offset, MAX_RUN_LENGTH)
            width_index = next(index for index, width in enumerate(LENGTH_FIELD_WIDTHS) if run_length <= 2**width)
            bit_fields.append(f"1{width_index:02b}{run_length - 1:0{LENGTH_FIELD_WIDTHS[width_index]}b}{value:08b}")
    packed: list[int] = np.packbits(np.frombuffer("".join(bit_fields).encode(), np.uint8) - ord("0")).tolist()
    return packed
