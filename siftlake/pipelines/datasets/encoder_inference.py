"""Loading a lake's encoder, choosing its precision, and running it over image files."""

from collections.abc import Callable, Iterator
from itertools import tee
from typing import NamedTuple

import polars as pl

from siftlake.arrays import Floats, Pixels, get_evenly_spaced_indices
from siftlake.errors import SiftlakeError
from siftlake.lake.store import Lake
from siftlake.parallel import map_in_threads
from siftlake.pipelines.datasets.image_loading import Loader, decode_samples
from siftlake.pipelines.datasets.weight_store import resolve_encoder_source
from siftlake.ssl.encoders import load_encoder
from siftlake.ssl.feature_maps import QuantisedFeatureMap, has_feature_maps
from siftlake.ssl.jpeg_header import EncodedJpeg
from siftlake.ssl.precision import FIDELITY_SAMPLE_COUNT, Engine, InferenceMode, select_inference_mode
from siftlake.ssl.spec import DEVICE_INPUT_CHUNK_SIZE, EncoderInput

MAX_FP32_IMAGE_COUNT = 2 * FIDELITY_SAMPLE_COUNT  # up to this count, fp32 is faster than checking a precision


class EncoderOutput(NamedTuple):
    vector: Floats
    feature_map: QuantisedFeatureMap | None = None


def load_verified_engine(lake: Lake, encoder_key: str, model_name: str, device: str) -> Engine:
    """Load the encoder `model_name`. Raise SiftlakeError unless it still has the key of the stored embeddings."""
    source = resolve_encoder_source(lake, model_name)
    engine = load_encoder(source, device)
    if engine.spec.key != encoder_key:
        raise SiftlakeError(
            f"The weights of {source!r} have changed since the lake was embedded. Run `siftlake embed --encoder`."
        )
    return engine


def check_fidelity(engine: Engine, images: pl.DataFrame, requested_precision: str) -> InferenceMode:
    """Return the fastest mode that preserves the embeddings of an evenly spaced sample of `images`.

    An adapted encoder takes the mode of its base, as it did when it was fitted.
    """
    engine = getattr(engine, "base", engine)
    if requested_precision == "auto" and len(images) <= MAX_FP32_IMAGE_COUNT:
        return InferenceMode("fp32", None, decodes_on_device=False)

    def prepare_inputs(data: bytes) -> tuple[Pixels, EncoderInput]:
        pixels = engine.spec.prepare(data)
        return pixels, engine.spec.prepare_for_device(data) if engine.can_decode_jpegs else pixels

    sample = images[get_evenly_spaced_indices(len(images), FIDELITY_SAMPLE_COUNT)]
    pairs = [pair for _, pair in decode_samples(sample, prepare_inputs, {})]
    return select_inference_mode(
        engine, [pixels for pixels, _ in pairs], [device_input for _, device_input in pairs], requested_precision
    )


def encode_images(
    load_engine: Callable[[], Engine],
    encoder_key: str,
    mode: InferenceMode,
    outputs_feature_maps: bool,
    load_images: Loader,
) -> Iterator[tuple[int, EncoderOutput | str]]:
    """Yield each image's row index, and the encoder's output or the reason why the engine could not decode it.

    A node whose hardware does not support `mode` uses fp32, or decodes on the host.
    """
    engine = load_engine()
    if engine.spec.key != encoder_key:
        raise SiftlakeError("A Ray node has different weights under this encoder's name. Update its model cache.")
    if mode.decodes_on_device and engine.can_decode_jpegs:
        loaded_images = load_images(engine.spec.prepare_for_device, DEVICE_INPUT_CHUNK_SIZE)
    else:
        loaded_images = load_images(engine.spec.prepare)
    # The engine reads ahead, so the row indices are taken from a second iterator.
    engine_input, indexed_images = tee(loaded_images)
    inputs = (image for _, image in engine_input)
    precision = mode.precision if mode.precision in engine.precisions else "fp32"
    if outputs_feature_maps and has_feature_maps(engine):
        outputs = map_in_threads(_quantise_output, engine.compute_feature_maps(inputs, precision))
    else:
        outputs = map(EncoderOutput, engine.embed(inputs, precision))
    for output, (row, image) in zip(outputs, indexed_images, strict=False):
        yield row, image.error if isinstance(image, EncodedJpeg) and image.error else output


def _quantise_output(output: tuple[Floats, Floats]) -> EncoderOutput:
    return EncoderOutput(output[0], QuantisedFeatureMap.quantise(output[1]))
