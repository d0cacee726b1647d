"""Choosing the training images that an adapter is fitted on, and running the base encoder on them."""

import time
from dataclasses import dataclass
from itertools import batched, chain, islice, tee

import polars as pl
import torch
from torch import Tensor

from siftlake import defaults
from siftlake.budget import TimeBudget
from siftlake.devices import resolve_device
from siftlake.pipelines.datasets.encoder_inference import check_fidelity
from siftlake.pipelines.datasets.image_loading import create_unreadable_error, decode_samples
from siftlake.pipelines.training.linear_probe import TRAINING_LABEL
from siftlake.progress import Progress, track_progress
from siftlake.ssl.adapter import BATCH_SIZES, stack_base_outputs
from siftlake.ssl.descriptors import BASE_INPUT_NAMES, StagePooling, compute_base_inputs, fit_stage_poolings
from siftlake.ssl.encoders import load_encoder
from siftlake.ssl.feature_maps import has_feature_maps
from siftlake.ssl.spec import EncoderSpec
from siftlake.training.planning.pretraining_plan import MAX_ANCHOR_COUNT, POOLING_IMAGE_COUNT

MIN_ANCHOR_COUNT = 2
MAX_SELECTION_LABELS = 800
ENCODING_TIME_FRACTION = 0.4  # of the budget; images that are not encoded by then are omitted


@dataclass(frozen=True)
class Anchors:
    """The images that an adapter is fitted on, with the inputs that come from its base encoder."""

    samples: pl.DataFrame  # the first rows of `select_anchor_images`, without unreadable ones
    base_encoder: str
    base_spec: EncoderSpec
    base_pooling: StagePooling  # on the CPU
    inputs: dict[str, Tensor]  # (samples, dim) for each of BASE_INPUT_NAMES, on the CPU
    seconds_per_image: float  # of the base encoder
    skipped: dict[str, str]  # the reason for each file that could not be read


def select_anchor_images(images: pl.DataFrame) -> pl.DataFrame:
    """Return at most MAX_ANCHOR_COUNT of the shuffled `images`, most important first, with `is_selection_label`.

    POOLING_IMAGE_COUNT random images come first, and then the selection labels, drawn round-robin from the classes.
    """
    labelled = images.filter(TRAINING_LABEL).sort(pl.int_range(pl.len()).over("label"), maintain_order=True)
    is_selection_label = pl.col("id").is_in(labelled["id"].head(MAX_SELECTION_LABELS).implode())
    is_important = is_selection_label | (pl.int_range(pl.len()) < POOLING_IMAGE_COUNT)
    images = images.with_columns(is_selection_label=is_selection_label)
    return images.sort(is_important, descending=True, maintain_order=True).head(MAX_ANCHOR_COUNT)


def encode_anchors(
    images: pl.DataFrame, base_encoder: str, device: str, budget: TimeBudget, progress: Progress
) -> Anchors:
    """Run `base_encoder`, which provides feature maps, on as many anchors among `images` as `budget` allows."""
    engine, samples = load_encoder(base_encoder, device), select_anchor_images(images)
    assert has_feature_maps(engine)
    torch_device = torch.device(resolve_device(device))
    precision = check_fidelity(engine, samples, defaults.PRECISION).precision
    skipped: dict[str, str] = {}
    start_time = time.monotonic()
    decoded = track_progress(
        decode_samples(samples, engine.spec.prepare, skipped), "Running the base encoder", len(samples), progress
    )
    indexed_images, engine_input = tee(budget.iterate_within(ENCODING_TIME_FRACTION, decoded, POOLING_IMAGE_COUNT))
    outputs = engine.compute_feature_maps((pixels for _, pixels in engine_input), precision)
    indexed_outputs = zip((row for row, _ in indexed_images), outputs, strict=True)
    first_outputs = list(islice(indexed_outputs, POOLING_IMAGE_COUNT))
    if len(first_outputs) < MIN_ANCHOR_COUNT:
        raise create_unreadable_error(f"Fewer than {MIN_ANCHOR_COUNT} images could be read", skipped)
    _, first_maps = stack_base_outputs([output for _, output in first_outputs], torch_device)
    (pooling,), _ = fit_stage_poolings([first_maps.flatten(1, 2)])
    rows: list[int] = []
    batch_inputs = []
    for batch in batched(chain(first_outputs, indexed_outputs), BATCH_SIZES[torch_device.type]):
        batch_rows, batch_outputs = zip(*batch, strict=True)
        batch_inputs.append(compute_base_inputs(pooling, *stack_base_outputs(batch_outputs, torch_device)))
        rows += batch_rows
    inputs = {name: torch.cat([batch[name] for batch in batch_inputs]).cpu() for name in BASE_INPUT_NAMES}
    seconds_per_image = (time.monotonic() - start_time) / len(rows)
    return Anchors(samples[rows], base_encoder, engine.spec, pooling.cpu(), inputs, seconds_per_image, skipped)
