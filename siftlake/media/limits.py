"""The limits on one image, and the budgets that keep concurrent decoding within 4 GiB."""

from siftlake.errors import InvalidImageError
from siftlake.parallel import TaskBudget

MAX_FILE_BYTES = 2**30
MAX_DECODED_BYTES = 2**30  # of the values of all bands, before their conversion to 8 bits
MAX_PIXELS = 150_000_000
MAX_FRAME_PIXELS = 36_000_000  # of a video: 8K, the largest size that H.264 and HEVC define
TOO_LARGE_REASON = f"more than {MAX_PIXELS:,} pixels"

FILE_BYTES_BUDGET = TaskBudget(MAX_FILE_BYTES)
PIXEL_BUDGET = TaskBudget(MAX_PIXELS)


def check_size(pixel_count: int, bytes_per_pixel: int = 1, *, reserves_memory: bool = True) -> None:
    """Raise InvalidImageError if an image exceeds MAX_PIXELS or MAX_DECODED_BYTES. Otherwise, reserve its memory."""
    decoded_bytes = pixel_count * bytes_per_pixel
    if pixel_count > MAX_PIXELS:
        raise InvalidImageError(TOO_LARGE_REASON)
    if decoded_bytes > MAX_DECODED_BYTES:
        raise InvalidImageError(
            f"its decoded values take {decoded_bytes / 2**30:.1f} GiB, more than {MAX_DECODED_BYTES >> 30} GiB; "
            "split it into tiles"
        )
    if reserves_memory:
        PIXEL_BUDGET.reserve(max(pixel_count, decoded_bytes * MAX_PIXELS // MAX_DECODED_BYTES))
