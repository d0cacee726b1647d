"""Preprocessing of camera files into one image: cropping, foreground extraction and joining of views."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from siftlake.arrays import Pixels
from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.media.bit_depth import Scales
from siftlake.media.foreground import extract_foreground
from siftlake.media.image import (
    decode_high_bit_depth,
    is_tiff,
    open_image,
    open_tiff,
    read_format_and_orientation,
    translate_decoder_errors,
)
from siftlake.media.limits import check_size
from siftlake.media.portable import encode_image
from siftlake.media.raw_image import apply_orientation
from siftlake.media.source_image import decode_source


@dataclass(frozen=True)
class PreprocessingConfig:
    """Each view is cropped and its foreground extracted; the views are then concatenated horizontally.

    The fields are stored as JSON. A configuration that keeps the geometry of the images is false.
    """

    crop: tuple[float, ...] = ()  # (x1, y1, x2, y2); or a centre crop, as (width, height) or (fraction,)
    views: tuple[str, ...] = ()  # the keyword in each camera's paths
    depth: tuple[str, ...] = ()  # the keyword in a photo's path, and the one in its depth image's path
    backgrounds: tuple[str, ...] = ()  # for each view, the lake path of a depth image of the empty scene
    bands: tuple[int, ...] = ()  # the 1-based bands of a TIFF file: one for grey, or red, green and blue

    @classmethod
    def from_options(
        cls,
        crop: str | None,
        views: str | None,
        depth: str | None,
        backgrounds: Sequence[str],
        bands: str | None = None,
    ) -> "PreprocessingConfig":
        """Parse the options of `ingest`. Raise SiftlakeError if one is invalid."""
        config = cls(
            _parse_crop(crop),
            _parse_keyword_pair("--views", views, "top,side"),
            _parse_keyword_pair("--depth", depth, "rgb,depth"),
            tuple(backgrounds),
            _parse_bands(bands),
        )
        expected_count = config.view_count if depth else 0
        if len(backgrounds) != expected_count:
            raise SiftlakeError(
                "--depth needs one --background, a depth image of the empty scene, for each view: "
                f"expected {expected_count}, got {len(backgrounds)}."
            )
        return config

    def __bool__(self) -> bool:
        return bool(self.crop or self.views or self.depth)

    def __str__(self) -> str:
        options = {"crop": [f"{number:g}" for number in self.crop], "views": self.views, "depth": self.depth}
        options["bands"] = [str(number) for number in self.bands]
        arguments = [f"--{name} {','.join(values)}" for name, values in options.items() if values]
        return " ".join(arguments) or "no preprocessing"

    @property
    def view_count(self) -> int:
        return max(1, len(self.views))

    def compose_image(
        self, files: Sequence[bytes], backgrounds: Sequence[NDArray[Any]], scales: Scales | None = None
    ) -> bytes:
        """Return the preprocessed image: a JPEG if the first file is one, and otherwise a PNG.

        `files` holds each view's photo, then each view's depth image. `backgrounds` has an array per depth image.
        """
        photos = [decode_source(data, scales=scales, bands=self.bands).rgb for data in files[: self.view_count]]
        views = [self.apply_crop(rgb) for rgb in photos]
        for index, (depth_file, background) in enumerate(zip(files[self.view_count :], backgrounds, strict=True)):
            photo_shape = photos[index].shape
            depth = self.apply_crop(read_depth(depth_file), photo_shape)
            views[index] = extract_foreground(views[index], depth, self.apply_crop(background, photo_shape))
        height = max(map(len, views))
        widths = [max(1, round(view.shape[1] * height / len(view))) for view in views]
        check_size(sum(widths) * height)
        resized = [cv2.resize(view, (width, height)) for view, width in zip(views, widths, strict=True)]
        return encode_image(
            np.hstack(resized), "TIFF" if is_tiff(files[0]) else read_format_and_orientation(files[0])[0]
        )

    def apply_crop(self, pixels: NDArray[Any], reference_shape: tuple[int, ...] | None = None) -> Pixels:
        """Crop `pixels`. `crop` is in the coordinates of an image of `reference_shape`, by default `pixels.shape`."""
        if not self.crop:
            return pixels
        image_size = np.array((reference_shape or pixels.shape)[1::-1])
        if len(self.crop) == 4:
            corners = np.reshape(self.crop, (2, 2))
        else:
            crop_size = np.round(np.array(self.crop) * (image_size if len(self.crop) == 1 else 1)).clip(1)
            top_left = (image_size - crop_size) // 2
            corners = np.array([top_left, top_left + crop_size])
        if corners.min() < 0 or (corners > image_size).any():
            raise InvalidImageError(f"it is {image_size[0]} x {image_size[1]} pixels, too small for the crop")
        (left, top), (right, bottom) = (corners * pixels.shape[1::-1] / image_size).round().astype(int)
        return np.ascontiguousarray(pixels[top : max(bottom, top + 1), left : max(right, left + 1)])


def read_depth(data: bytes) -> NDArray[np.float32]:
    """Decode a depth image file into distances (rows, columns) in its stored unit. Non-finite values become 0."""
    with translate_decoder_errors():
        if is_tiff(data):
            raw = open_tiff(data).read()
            depth = raw.values if raw.nodata is None else np.where(raw.values == raw.nodata, 0, raw.values)
            depth = apply_orientation(depth, open_tiff(data).orientation)
        else:
            open_image(data)  # validates the format and the size
            depth = np.atleast_3d(decode_high_bit_depth(data))[..., :3]
    if (depth[..., 1:] != depth[..., :1]).any():
        raise InvalidImageError(
            "a depth image in colours; save the distances themselves, as a 16-bit PNG or a float TIFF"
        )
    return np.asarray(np.nan_to_num(depth[..., 0], posinf=0, neginf=0), np.float32)


def _parse_crop(crop: str | None) -> tuple[float, ...]:
    if crop is None:
        return ()
    try:
        numbers = tuple(map(float, crop.split(",")))
    except ValueError:
        numbers = ()
    match numbers:
        case (fraction,) if 0 < fraction <= 1:
            return numbers
        case (width, height) if min(numbers) >= 1 and width.is_integer() and height.is_integer():
            return numbers
        case (x1, y1, x2, y2) if 0 <= x1 < x2 and 0 <= y1 < y2 and all(map(float.is_integer, numbers)):
            return numbers
    raise SiftlakeError(
        f"--crop cannot be {crop!r}. Pass X1,Y1,X2,Y2 in integer pixels; or for a centre crop, WIDTH,HEIGHT or a "
        "fraction such as 0.8."
    )


def _parse_bands(bands: str | None) -> tuple[int, ...]:
    if bands is None:
        return ()
    numbers = [number.strip() for number in str(bands).split(",")]
    if len(numbers) not in (1, 3) or not all(re.fullmatch(r"[1-9][0-9]{0,4}", number) for number in numbers):
        raise SiftlakeError(
            f"--bands cannot be {bands!r}. Pass the bands for red, green and blue, such as 4,3,2, or one band for "
            "grey. The first band is 1."
        )
    return tuple(map(int, numbers))


def _parse_keyword_pair(option_name: str, text: str | None, example: str) -> tuple[str, ...]:
    if text is None:
        return ()
    keywords = tuple(keyword.strip() for keyword in text.split(","))
    if len(keywords) != 2 or not all(keywords) or keywords[0].casefold() == keywords[1].casefold():
        raise SiftlakeError(f"{option_name} takes two different path keywords, such as {example}, not {text!r}.")
    return keywords
