"""Inference through a user's Python function."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
from PIL import Image

from siftlake.arrays import Floats, Pixels, normalise_vectors
from siftlake.errors import SiftlakeError
from siftlake.media.image import decode_image
from siftlake.ssl.spec import EncoderSpec

BATCH_SIZE = 16
FINGERPRINT_SIDE = 224
FINGERPRINT_DECIMALS = 4  # of the unit vectors
MAX_REPETITION_ERROR = 0.002  # per element, between two calls


@dataclass(frozen=True)
class OriginalImageSpec(EncoderSpec):
    """Leaves resizing and normalisation to the function."""

    def prepare(self, data: bytes) -> Pixels:
        return decode_image(data).rgb


class CallableEngine:
    """An `Engine` for a `function` from a list of upright RGB PIL images to an array or tensor with one row for each.

    A function's weights cannot be hashed, so its key is a fingerprint of its outputs for fixed images.
    """

    spec: EncoderSpec
    precisions: tuple[str, ...] = ("fp32",)
    fast_precisions: tuple[str, ...] = ()
    can_decode_jpegs = False

    def __init__(self, function: Callable[[list[Image.Image]], Any]) -> None:
        self._function = function
        noise = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
        images = [np.asarray(Image.fromarray(pixels).resize((FINGERPRINT_SIDE, FINGERPRINT_SIDE))) for pixels in noise]
        vectors, repeated_vectors = self._compute_vectors(images), self._compute_vectors(images)
        if np.abs(vectors - repeated_vectors).max() > MAX_REPETITION_ERROR:
            raise SiftlakeError(
                "The encoder function returns different vectors for the same image. "
                "Call `eval()` on its model, and remove random augmentation."
            )
        digest = hashlib.sha256((vectors.round(FINGERPRINT_DECIMALS) + 0.0).tobytes()).hexdigest()  # + 0.0 removes -0.0
        name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
        self.spec = OriginalImageSpec(f"{name}-{digest[:8]}", FINGERPRINT_SIDE, (0.0,) * 3, (1.0,) * 3, "bicubic")

    def embed(self, images: Iterable[Any], precision: str) -> Iterator[Floats]:
        for batch in batched(images, BATCH_SIZE):
            yield from self._compute_vectors(batch)

    def _compute_vectors(self, images: Iterable[Pixels]) -> Floats:
        inputs = [Image.fromarray(rgb) for rgb in images]
        output = self._function(inputs)
        vectors = np.asarray(output.detach().float().cpu() if hasattr(output, "detach") else output)
        if vectors.dtype.kind not in "fiu" or vectors.ndim != 2 or len(vectors) != len(inputs) or not vectors.size:
            raise SiftlakeError(
                f"For {len(inputs)} images, the encoder function returned {vectors.dtype} values of shape "
                f"{vectors.shape}. It must return numbers of shape ({len(inputs)}, dimensions)."
            )
        if not np.isfinite(vectors).all():
            raise SiftlakeError("The encoder function returned values that are not finite.")
        return normalise_vectors(vectors.astype(np.float32))
