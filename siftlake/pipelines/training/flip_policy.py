"""Choosing the flip augmentations of `train` and `pretrain` from the labelled training samples."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import polars as pl

from siftlake.arrays import get_evenly_spaced_indices
from siftlake.budget import TimeBudget
from siftlake.engine.augmentation import AugmentationPreset
from siftlake.engine.augmentation_presets import MIN_VERTICAL_ASYMMETRY, measure_vertical_asymmetry
from siftlake.lake.snapshot import Snapshot
from siftlake.media.image import decode_image
from siftlake.pipelines.datasets.dataset_scope import encode_categories, infer_task
from siftlake.pipelines.datasets.image_loading import decode_samples
from siftlake.pipelines.models.targets import Targets, attach_target_classes, list_class_occurrences
from siftlake.ssl.backbone import Backbone
from siftlake.tasks import TASK_SPECS
from siftlake.training.data.dataset import ResizedImageDataset
from siftlake.training.data.flip_decision import FlipDecision, decide_flips
from siftlake.training.data.labelled_patches import MAX_PATCHES, MAX_PATCHES_PER_CLASS, LabelledPatches, collect_patches
from siftlake.training.data.orientation import has_enough_patches

TRAINING_FLIPS = ("horizontal", "vertical")  # in the order of `CanvasDataset.flips`
READING_TIME_FRACTION = 0.03
MIN_IMAGES_READ = 64  # read even if that exceeds the time limit
ASYMMETRY_IMAGE_COUNT = 64
DECODED_SIDE = 448  # the minimum shorter side at which `pretrain` decodes a labelled image


def decide_training_flips(
    dataset: ResizedImageDataset, samples: pl.DataFrame, backbone: Backbone | None, budget: TimeBudget
) -> FlipDecision:
    """Return, for each of TRAINING_FLIPS, the reason to disable it, or None if it preserves the labels of `dataset`.

    `samples` come from `attach_target_classes`, and are row for row with `dataset`.
    """
    canvases = dataset.images
    images = ((canvases[row], dataset.targets[row], dataset.groups[row]) for row in _select_rows(samples))
    patches = collect_patches(
        dataset.config.task,
        dataset.config.classes,
        budget.iterate_within(READING_TIME_FRACTION, images, MIN_IMAGES_READ),
    )
    if not has_enough_patches(patches):  # an invalid flip costs far more accuracy than a missing one
        return dict.fromkeys(TRAINING_FLIPS, "there are too few labelled examples to test for an orientation")
    measured_images = list(canvases[get_evenly_spaced_indices(len(canvases), ASYMMETRY_IMAGE_COUNT)])
    if measure_vertical_asymmetry(measured_images) <= MIN_VERTICAL_ASYMMETRY:
        return decide_flips(patches, TRAINING_FLIPS, backbone, budget)
    vertical_decision = {"vertical": "the top of the images differs from their bottom"}
    return decide_flips(patches, ["horizontal"], backbone, budget) | vertical_decision


def load_labelled_patches(
    snapshot: Snapshot, samples: pl.DataFrame, label_set: str, budget: TimeBudget
) -> LabelledPatches:
    """Return patches of the real, labelled training images among `samples`, which have `trainable` and `uris`."""
    task = infer_task(snapshot, label_set)
    is_withheld = pl.col("withheld") & TASK_SPECS[task].has_class_label
    samples = samples.filter("trainable", ~pl.col("synthetic"), ~is_withheld)
    samples = attach_target_classes(snapshot, samples, task, label_set).sort("content_hash")
    samples = samples[_select_rows(samples)]
    class_names = list_class_occurrences(samples, task, background=False).unique().sort().to_list()
    targets = Targets.load(snapshot, samples, task, label_set, class_names, background=False)
    group_ids = encode_categories(samples["group_id"])
    images = (
        (rgb, targets.get_target(row, rgb.shape[:2]), group_ids[row])
        for row, rgb in decode_samples(samples, lambda data: decode_image(data, min_shorter_side=DECODED_SIDE).rgb, {})
    )
    return collect_patches(task, class_names, budget.iterate_within(READING_TIME_FRACTION, images, MIN_IMAGES_READ))


def decide_pretraining_flips(
    preset: AugmentationPreset, patch_sets: Iterable[LabelledPatches], backbone: Backbone, budget: TimeBudget
) -> FlipDecision:
    """Return which flips of `preset` any of `patch_sets` rules out. Empty if none has enough labels to test."""
    decision: FlipDecision = {}
    for patches in filter(has_enough_patches, patch_sets):
        decision |= decide_flips(patches, [flip for flip in preset.flips if not decision.get(flip)], backbone, budget)
    if "diagonal" in decision:  # it exchanges the axes, so it is valid only if both of their flips are
        decision["diagonal"] = decision["diagonal"] or decision["horizontal"] or decision["vertical"]
    return decision


def apply_flip_decision(preset: AugmentationPreset, decision: FlipDecision) -> AugmentationPreset:
    """Return `preset` without the flips that `decision` disables."""
    return replace(preset, flips=tuple(flip for flip in preset.flips if not decision.get(flip)))


def _select_rows(samples: pl.DataFrame) -> Sequence[int]:
    """Return row indices that cover every class, and as many groups of each as possible, in any prefix."""
    rank = pl.int_range(pl.len())
    rows = samples.select("classes", "group_id").with_row_index().explode("classes", empty_as_null=False)
    rows = rows.sort(rank.over("classes", "group_id"), maintain_order=True).with_columns(rank=rank.over("classes"))
    rows = rows.filter(pl.col("rank") < MAX_PATCHES_PER_CLASS)
    # Pairs keep a time-limited prefix testable when there are very many classes.
    rows = rows.sort(pl.col("rank") // 2, "classes", maintain_order=True)
    return rows["index"].unique(maintain_order=True).head(MAX_PATCHES).to_list()
