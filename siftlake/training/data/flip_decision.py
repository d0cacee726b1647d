"""Decides from labelled patches which flips are valid augmentations, and describes the decision."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np
import torch

from siftlake.arrays import Floats, Ints
from siftlake.budget import TimeBudget
from siftlake.engine.devices import enter_inference_mode
from siftlake.engine.trainable_module import convert_to_float_images, normalise_images
from siftlake.errors import format_names
from siftlake.ssl.backbone import Backbone
from siftlake.training.data.labelled_patches import PATCH_SIDE, LabelledPatches
from siftlake.training.data.orientation import FLIPS, Orientation, find_orientation, iterate_descriptors

FlipDecision = dict[str, str | None]  # key of `FLIPS` -> the reason that the flip is disabled; None if it is enabled

SIDE_IN_NAME = re.compile(r"(?i:(?<![a-z])(left|right))|Left|Right|(?i:^[lr][_ -]|[_ -][lr]$)")
MAX_ENCODED_PATCHES = 192
ENCODER_BATCH_SIZE = 32
MIN_PATCHES_PER_ENCODED_CLASS = 4
ENCODING_TIME_FRACTION = 0.04  # of the time budget
MAX_LISTED_CLASSES = 4


def decide_flips(
    patches: LabelledPatches, flips: Sequence[str], backbone: Backbone | None, budget: TimeBudget
) -> FlipDecision:
    """Return, for each of `flips`, the reason to disable it, or None if it preserves the distribution of every class.

    The features of `backbone`, which tolerate shifts and clutter, are computed only for flips that pixel and position
    features do not rule out.
    """
    if sided_names := [name for name in patches.class_names if SIDE_IN_NAME.search(name)]:
        return dict.fromkeys(flips, f"class names distinguish left from right ({_format_class_names(sided_names)})")
    orientations = {flip: _find_descriptor_orientation(patches, flip) for flip in flips}
    undecided = [flip for flip in flips if orientations[flip] is None]
    if backbone is not None and undecided and len(patches.class_ids):
        rows = _select_encoded_rows(patches.class_ids)
        batches = _encode_patches(backbone, patches.select_rows(rows), undecided)
        original, *flipped = np.concatenate(
            list(budget.iterate_within(ENCODING_TIME_FRACTION, batches, min_count=1)), axis=1
        )
        encoded = patches.select_rows(rows[: len(original)])
        for flip, features in zip(undecided, flipped, strict=True):
            orientations[flip] = find_orientation(encoded, original, features)
    return {
        flip: _describe_orientation(orientation, patches.class_names) if orientation else None
        for flip, orientation in orientations.items()
    }


def describe_flips(decision: FlipDecision) -> str:
    """Return `decision` as a sentence for a summary."""
    flips_by_reason = defaultdict(list)
    for flip, reason in decision.items():
        flips_by_reason[reason].append(flip)
    clauses = (
        f"{' and '.join(flips)} " + (f"off, because {reason}" if reason else "on, as no orientation was detected")
        for reason, flips in flips_by_reason.items()
    )
    return f"Flips: {'; '.join(clauses)}."


def _find_descriptor_orientation(patches: LabelledPatches, flip: str) -> Orientation | None:
    descriptors = iterate_descriptors(patches, FLIPS[flip]) if len(patches.class_ids) else ()
    return next(filter(None, (find_orientation(patches, *features) for features in descriptors)), None)


def _describe_orientation(orientation: Orientation, class_names: Sequence[str]) -> str:
    names = _format_class_names([class_names[class_id] for class_id in orientation.class_ids]) or "the classes"
    return f"flipped examples of {names} differ from real ones"


def _format_class_names(names: Sequence[str]) -> str:
    return format_names(names, MAX_LISTED_CLASSES)


def _select_encoded_rows(class_ids: Ints) -> Ints:
    """Select a few rows from each class in turn, so that any prefix has several rows of each class that it includes."""
    order = np.argsort(class_ids, kind="stable")
    rank_in_class = np.arange(len(order)) - np.searchsorted(class_ids[order], class_ids[order])
    order = order[np.argsort(rank_in_class // MIN_PATCHES_PER_ENCODED_CLASS, kind="stable")]
    return np.asarray(order[:MAX_ENCODED_PATCHES])


def _encode_patches(backbone: Backbone, patches: LabelledPatches, flips: Sequence[str]) -> Iterator[Floats]:
    """Yield (1 + len(flips), batch size, features): the patches' features, then those of each flipped version."""
    encoder = copy.deepcopy(backbone)  # `set_shape` resamples a ViT's position embeddings in place
    encoder.set_shape(PATCH_SIDE, PATCH_SIDE)
    for rows in batched(range(len(patches.pixels)), ENCODER_BATCH_SIZE):
        pixels = patches.pixels[list(rows)]
        versions = np.concatenate([pixels, *(FLIPS[flip].transform_pixels(pixels) for flip in flips)])
        with enter_inference_mode(encoder) as device:
            images = convert_to_float_images(torch.from_numpy(versions).to(device))
            images = torch.nn.functional.interpolate(images, encoder.shape, mode="bilinear")
            features = encoder(normalise_images(images, encoder.spec.mean, encoder.spec.std)).float().cpu().numpy()
        yield features.reshape(1 + len(flips), len(pixels), -1)
