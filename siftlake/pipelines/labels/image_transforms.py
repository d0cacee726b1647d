"""The transform from the coordinates of an imported item to the upright pixels of its sample."""

from collections.abc import Sequence
from contextlib import suppress

from siftlake.errors import InvalidImageError
from siftlake.formats.annotations.coordinates import FIRST_TRANSPOSING_ORIENTATION, CoordinateTransform
from siftlake.formats.annotations.drawing_frame import Size, correct_declared_sizes
from siftlake.formats.annotations.schema import ImageAnnotation
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.views.fragments import URI_SQL
from siftlake.media.files import read_original
from siftlake.media.image import read_format_and_orientation


class ImageTransforms:
    """The sizes and EXIF orientations of a data set's images. Every item passed to it has a `sample_id`."""

    def __init__(self, snapshot: Snapshot) -> None:
        samples = snapshot.query_frame(f"SELECT id, width, height, {URI_SQL}, content_hash FROM _present")
        self._images = {row[0]: row[1:] for row in samples.iter_rows()}
        self._orientations: dict[str, int] = {}  # by content hash

    def get_size(self, item: ImageAnnotation) -> Size:
        """Return the upright (width, height) of the item's image."""
        width, height, *_ = self._images[item.sample_id]
        return width, height

    def correct_declared_sizes(self, items: Sequence[ImageAnnotation]) -> None:
        """Set the upright size on each of `items` that declares the stored size, but was drawn upright."""
        correct_declared_sizes(items, self.get_size, self._is_transposed)

    def create_transform(
        self, item: ImageAnnotation, declared_size: Size, is_relative: bool = False
    ) -> CoordinateTransform:
        """Return the transform for coordinates in an image of `declared_size`, or raise SizeMismatchError."""
        return CoordinateTransform.from_sizes(
            declared_size, self.get_size(item), lambda: self._read_orientation(item), is_relative
        )

    def _read_orientation(self, item: ImageAnnotation) -> int:
        *_, uri, content_hash = self._images[item.sample_id]
        if content_hash not in self._orientations:
            self._orientations[content_hash] = read_format_and_orientation(read_original(uri, content_hash))[1]
        return self._orientations[content_hash]

    def _is_transposed(self, item: ImageAnnotation) -> bool:
        with suppress(InvalidImageError):  # reported when the item is transformed
            return self._read_orientation(item) >= FIRST_TRANSPOSING_ORIENTATION
        return False
