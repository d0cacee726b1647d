"""Reading of TIFF files as their tags describe them: bands, photometric interpretation, extra samples and nodata."""

import io
import json
import logging
import math
import re
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from siftlake.errors import InvalidImageError
from siftlake.media.blocks import iterate_blocks
from siftlake.media.limits import MAX_DECODED_BYTES, check_size
from siftlake.media.raw_image import EXIF_TRANSFORMS, RawImage

MAX_BANDS = 16  # a file with more needs an explicit band choice
MAX_SEGMENT_BYTES = MAX_DECODED_BYTES // 2  # of a compressed strip or tile, which is decoded beside the whole image
READ_BUFFER_BYTES = 2**24
MEASUREMENT_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
COMMON_COMPRESSIONS = {
    COMPRESSION.NONE, COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4, COMPRESSION.LZW,
    COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE, COMPRESSION.PACKBITS,
}  # fmt: skip
GDAL_ITEM_PATTERN = re.compile(r'<Item\b[^>]*\bsample="(\d+)"[^>]*\brole="(?:colorinterp|description)"[^>]*>(\w+)<')

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # InvalidImageError reports the reason instead


class TiffImage:
    """The first full-resolution image of the TIFF file `data`. Only `read` decodes pixels.

    `bands` are the 1-based numbers of one band for grey, or of three for red, green and blue; empty for the default.
    """

    def __init__(self, data: bytes, bands: Sequence[int] = ()) -> None:
        self._file_size = len(data)
        self._requested_bands = tuple(bands)
        buffer = io.BytesIO(data)
        weakref.finalize(self, buffer.close)  # tifffile's reference cycles would keep `data` until a garbage collection
        # With `is_ome`, tifffile would open the other files that the OME description names.
        self._file = cast(Any, tifffile.TiffFile(buffer, is_ome=False, is_scanimage=False))
        self._image_indices = [
            index for index, page in enumerate(self._file.pages) if not (page.keyframe.subfiletype & 0b101)
        ] or [0]  # without overviews and transparency masks
        if not len(self._file.pages):
            raise InvalidImageError("damaged header")
        self._page = self._file.pages[self._image_indices[0]].keyframe
        orientation = self._page.tags.valueof("Orientation")
        self.orientation = int(orientation) if orientation in EXIF_TRANSFORMS else 1

    @property
    def page_count(self) -> int:
        """The number of images in the file. Overviews and the pages that hold one image's bands do not count."""
        return max(1, len(self._image_indices) // len(self._page_indices))

    @property
    def is_photo(self) -> bool:
        """Whether this is an 8-bit image with no bands to choose from, which any viewer displays correctly."""
        page = self._page
        if self._requested_bands or len(self._page_indices) > 1 or self._image_indices[0]:
            return False
        if page.photometric not in (*MEASUREMENT_PHOTOMETRICS, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE):
            return page.compression in COMMON_COMPRESSIONS  # CMYK, YCbCr and Lab
        is_rgb = page.photometric == PHOTOMETRIC.RGB
        has_alpha = self._alpha_index is not None or (is_rgb and page.samplesperpixel == 4 and not page.extrasamples)
        return bool(
            np.max(page.bitspersample) <= 8
            and page.sampleformat == 1
            and page.samplesperpixel == (3 if is_rgb else 1) + has_alpha
            and page.compression in COMMON_COMPRESSIONS
            and not (has_alpha and page.planarconfig == 2)
            and not (self._file.is_bigtiff and self._file.byteorder == ">")
        )

    def read(self) -> RawImage:
        """Decode the chosen bands, as stored: without applying `orientation`."""
        page = self._page
        band_indices = self._choose_band_indices()
        stored = self._read_bands()
        alpha = None if self._alpha_index is None or self._requested_bands else stored[..., self._alpha_index].copy()
        is_whole = band_indices == list(range(stored.shape[2]))
        values, nodata = self._interpret_values(stored if is_whole else stored[..., band_indices])
        has_choice = self._requested_bands or len(self._colour_indices) not in (1, 3) or band_indices[0]
        numbers = ",".join(str(index + 1) for index in band_indices)
        return RawImage(
            values,
            alpha,
            EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
            nodata,
            f"bands {numbers} of {self._band_count}" if has_choice else None,
        )

    @cached_property
    def _page_indices(self) -> Sequence[int]:
        """The pages that form the first image: one, unless the description declares the pages as bands or rows."""
        page = self._page
        if len(self._image_indices) == 1 or page.samplesperpixel > 1:
            return self._image_indices[:1]
        if self._has_row_pages:
            return self._image_indices[: self._declared_shape[0]]
        sizes = self._declared_axis_sizes
        if "C" in sizes:
            axes = list(sizes)
            stride = math.prod(sizes[axis] for axis in axes[: axes.index("C")])
            return self._image_indices[: stride * max(1, sizes["C"]) : stride]
        return self._image_indices if self._requested_bands else self._image_indices[:1]

    @cached_property
    def _shaped_metadata(self) -> dict[str, Any]:
        """The description that `tifffile.imwrite` writes."""
        description = self._page.shaped_description or ""
        return json.loads(description) if description.startswith("{") else {}

    @property
    def _declared_shape(self) -> list[int]:
        return list(self._shaped_metadata.get("shape", ()))

    @property
    def _has_row_pages(self) -> bool:
        """`tifffile.imwrite` stores an array (rows, columns, bands) that is not RGB(A) as one page per row."""
        shape = self._declared_shape
        return (
            len(shape) == 3
            and self._page.samplesperpixel == 1
            and self._shaped_metadata.get("axes", "YX").startswith("YX")
            and 1 < shape[2] <= MAX_BANDS
            and shape[2] < min(shape[:2])
        )

    @property
    def _declared_axis_sizes(self) -> dict[str, int]:
        """The size of each axis across the pages, fastest first, as ImageJ, OME or tifffile declares it."""
        if self._file.imagej_metadata:
            return {"C": size} if (size := self._file.imagej_metadata.get("channels")) else {}
        description = self._page.description
        if order := re.search(r'DimensionOrder="XY([CZT]{3})"', description):
            sizes = dict(reversed(re.findall(r'\bSize([CZT])="(\d+)"', description)))  # of the first image
            return {axis: int(sizes.get(axis, 1)) for axis in order[1]}
        return dict(zip(self._shaped_metadata.get("axes", "")[-3::-1], self._declared_shape[-3::-1], strict=False))

    @property
    def _band_count(self) -> int:
        page = self._page
        return int(page.imagewidth if self._has_row_pages else len(self._page_indices) * page.samplesperpixel)

    @property
    def _alpha_index(self) -> int | None:
        extra_samples = self._page.extrasamples
        first_index = self._page.samplesperpixel - len(extra_samples)
        alpha_kinds = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
        return next((index for index, kind in enumerate(extra_samples, first_index) if kind in alpha_kinds), None)

    @property
    def _colour_indices(self) -> list[int]:
        alpha_index = self._alpha_index
        return [index for index in range(self._band_count) if index != alpha_index]

    def _choose_band_indices(self) -> list[int]:
        """Return the 0-based indices of the one or three bands to display."""
        count = self._band_count
        if self._requested_bands:
            if max(self._requested_bands) > count:
                raise InvalidImageError(f"--bands selects band {max(self._requested_bands)}, and the file has {count}")
            return [number - 1 for number in self._requested_bands]
        if count > MAX_BANDS:
            raise InvalidImageError(f"it has {count} bands, more than {MAX_BANDS}; choose one or three with --bands")
        gdal_items = GDAL_ITEM_PATTERN.findall(str(self._page.tags.valueof("GDAL_METADATA")))
        named_indices = {name.lower(): int(index) for index, name in gdal_items}
        if named_indices.keys() >= {"red", "green", "blue"}:
            return [named_indices[name] for name in ("red", "green", "blue")]
        indices = self._colour_indices
        return [*indices, indices[0]] if len(indices) == 2 else indices[:3]

    def _read_bands(self) -> NDArray[Any]:
        """Return every band, in the shape (rows, columns, bands)."""
        page = self._page
        if page.dtype is None:
            raise InvalidImageError(f"TIFF samples of {page.bitspersample} bits are not supported")
        page_count = len(self._page_indices)
        pixel_count = page_count * page.size // self._band_count
        check_size(pixel_count, self._band_count * page.dtype.itemsize)
        if page.compression != COMPRESSION.NONE and math.prod(page.chunks) * page.dtype.itemsize > MAX_SEGMENT_BYTES:
            raise InvalidImageError(f"a compressed strip of more than {MAX_SEGMENT_BYTES >> 20} MiB; save it tiled")
        stack = np.empty((page_count, *page.shaped), page.dtype)  # pages, planes, depth, rows, columns, samples
        for output, index in zip(stack, self._page_indices, strict=True):
            self._read_page(self._file.pages[index], output)
        if self._has_row_pages:
            return stack[:, 0, 0, :, :, 0]
        return stack[:, :, 0].transpose(2, 3, 0, 1, 4).reshape(page.imagelength, page.imagewidth, -1)

    def _read_page(self, page: Any, output: NDArray[Any]) -> None:
        if (page.shaped, page.dtype) != (self._page.shaped, self._page.dtype):
            raise InvalidImageError("its pages differ in size or type, so they cannot be the bands of one image")
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > self._file_size:
            raise InvalidImageError("damaged image: the file is truncated")
        page.asarray(out=output, maxworkers=1, buffersize=READ_BUFFER_BYTES)

    def _interpret_values(self, values: NDArray[Any]) -> tuple[NDArray[Any], float | None]:
        """Return `values` as intensities that increase with brightness, and the nodata value on the same scale."""
        page = self._page
        nodata_text = page.tags.valueof("GDAL_NODATA")
        nodata = float(nodata_text.replace(",", ".")) if nodata_text else None
        is_decoded_to_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression != COMPRESSION.NONE
        if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
            return _apply_palette(values[..., 0], page.colormap), None
        if page.photometric not in (*MEASUREMENT_PHOTOMETRICS, PHOTOMETRIC.RGB) and not is_decoded_to_rgb:
            name = getattr(page.photometric, "name", page.photometric)
            raise InvalidImageError(f"the photometric interpretation {name} is not supported with these TIFF tags")
        if values.dtype.kind == "c":
            values = np.abs(values)
        elif page.bitspersample < 8:
            values = values.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            white = 2 ** max(8, page.bitspersample) - 1 if values.dtype.kind == "u" else 0
            return np.subtract(white, values, out=values), None if nodata is None else white - nodata
        return values, nodata


def _apply_palette(indices: NDArray[Any], colormap: NDArray[Any]) -> NDArray[np.uint8]:
    """`colormap` has the shape (3, entries), with 16-bit levels, or 8-bit ones from some writers."""
    palette = (colormap.T >> (8 if colormap.max() > 255 else 0)).astype(np.uint8)
    rgb = np.empty((*indices.shape, 3), np.uint8)
    for block in iterate_blocks(indices.shape):
        rgb[block] = palette.take(indices[block], axis=0)
    return rgb
