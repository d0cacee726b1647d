"""Selecting the fastest numeric precision and decoder that preserve the embeddings of the user's images."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from siftlake.arrays import Floats, Pixels
from siftlake.errors import SiftlakeError, format_names
from siftlake.ssl.jpeg_header import EncodedJpeg
from siftlake.ssl.spec import EncoderInput, EncoderSpec

PRECISIONS = ("auto", "int8-merged", "int8", "bf16", "fp16", "fp32")
FIDELITY_SAMPLE_COUNT = 32
# Limits on the sample's cosines to fp32, with a margin so that images outside the sample stay above 0.98.
MIN_COSINE = 0.99
MIN_MEAN_COSINE = 0.997


class Engine(Protocol):
    """A loaded encoder with its inference backend."""

    spec: EncoderSpec
    precisions: tuple[str, ...]  # every supported precision
    fast_precisions: tuple[str, ...]  # those that are faster than fp32 on this hardware, fastest first
    can_decode_jpegs: bool  # whether `embed` takes the results of `spec.prepare_for_device`

    def embed(self, images: Iterable[EncoderInput], precision: str) -> Iterator[Floats]:
        """Yield one unit vector for each of `images`, in order. The images are preprocessed as `spec` describes."""


class InferenceMode(NamedTuple):
    precision: str
    worst_cosine: float | None  # the lowest cosine to fp32 on the sample, if it was measured
    decodes_on_device: bool


def select_inference_mode(
    engine: Engine, sample_images: Sequence[Pixels], device_inputs: Sequence[EncoderInput], requested: str
) -> InferenceMode:
    """Select the precision as `select_precision` does, then decoding on the device if it is within the same limits.

    `device_inputs` are the results of `prepare_for_device` for the files of `sample_images`. A `requested` precision of
    "fp32" is the reference, so it always decodes on the host.
    """
    precision, worst_cosine = select_precision(engine, sample_images, requested)
    jpeg_indices = [index for index, image in enumerate(device_inputs) if isinstance(image, EncodedJpeg)]
    if jpeg_indices and requested != "fp32":
        fp32_vectors = np.stack(list(engine.embed([sample_images[index] for index in jpeg_indices], "fp32")))
        cosine = _measure_fidelity(engine, [device_inputs[index] for index in jpeg_indices], precision, fp32_vectors)
        if cosine is not None:
            return InferenceMode(precision, min(cosine, worst_cosine or 1), decodes_on_device=True)
    return InferenceMode(precision, worst_cosine, decodes_on_device=False)


def select_precision(engine: Engine, sample_images: Sequence[Pixels], requested: str) -> tuple[str, float | None]:
    """Return the precision to use, and the lowest cosine to fp32 on `sample_images` if it was measured.

    If `requested` is "auto", the precision is the fastest one within `MIN_COSINE` and `MIN_MEAN_COSINE` of fp32.
    """
    if requested != "auto":
        if requested not in engine.precisions:
            choices = format_names(["auto", *engine.precisions])
            raise SiftlakeError(
                f"This encoder cannot run at precision {requested!r} on this device. Choose one of {choices}."
            )
        return requested, None
    if sample_images and engine.fast_precisions:
        fp32_vectors = np.stack(list(engine.embed(sample_images, "fp32")))
        for precision in engine.fast_precisions:
            if (cosine := _measure_fidelity(engine, sample_images, precision, fp32_vectors)) is not None:
                return precision, cosine
    return "fp32", None


def _measure_fidelity(
    engine: Engine, images: Sequence[EncoderInput], precision: str, fp32_vectors: Floats
) -> float | None:
    """Return the lowest cosine between `fp32_vectors` and the embeddings of `images`, or None if a limit is missed."""
    cosines = (np.stack(list(engine.embed(images, precision))) * fp32_vectors).sum(axis=1)
    return float(cosines.min()) if cosines.min() >= MIN_COSINE and cosines.mean() >= MIN_MEAN_COSINE else None
