"""Division of an image into blocks, which bounds the temporary arrays of a per-pixel computation."""

from collections.abc import Iterator, Sequence

BLOCK_PIXELS = 2**20

type Block = tuple[slice, slice]  # rows, columns


def iterate_blocks(shape: Sequence[int]) -> Iterator[Block]:
    """Yield blocks of at most BLOCK_PIXELS that cover an image of `shape` (rows, columns, ...) in row-major order."""
    height, width = shape[:2]
    row_count = max(1, BLOCK_PIXELS // max(1, width))
    for top in range(0, height, row_count):
        for left in range(0, width, BLOCK_PIXELS):
            yield slice(top, min(height, top + row_count)), slice(left, min(width, left + BLOCK_PIXELS))
