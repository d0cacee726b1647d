"""The samples that models may be scored on: real, usable, labelled, predicted, and outside their training groups."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from siftlake.errors import NotEnoughLabelsError
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.coco_ids import sort_by_coco_image_id
from siftlake.pipelines.datasets.dataset_scope import build_selection_filter, load_samples
from siftlake.pipelines.datasets.usability import describe_exclusions, drop_unusable
from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.exposure import add_near_duplicates, is_exposed
from siftlake.pipelines.models.fitted_images import load_model_images
from siftlake.pipelines.models.prediction_store import find_unpredicted_samples
from siftlake.pipelines.models.targets import attach_target_classes
from siftlake.tasks import TASK_SPECS


class ScoredSamples(NamedTuple):
    """The samples of one split, and the counts of those that were omitted."""

    samples: pl.DataFrame
    split: str
    excluded_counts: dict[str, int]  # of unusable samples, by reason
    exposed_count: int  # samples in a group that one of the models was fitted on
    unpredicted_count: int  # samples for which an imported model has no prediction


def load_labelled_samples(snapshot: Snapshot, task: str, label_set: str, where: str | None = None) -> pl.DataFrame:
    """Return the real samples that match `where` and have ground truth for `task`, as from `attach_target_classes`."""
    samples = load_samples(snapshot, label_set).with_columns(label="given")
    samples = samples.filter(build_selection_filter(snapshot, where), ~pl.col("synthetic"))
    samples = attach_target_classes(snapshot, samples, task, label_set)
    return sort_by_coco_image_id(snapshot, samples, label_set) if TASK_SPECS[task].has_boxes else samples


def select_scored_samples(
    snapshot: Snapshot, models: Sequence[Model], labelled: pl.DataFrame, split: str | None, label_set: str
) -> ScoredSamples:
    """Return the rows of `labelled` in `split` on which all `models` can be scored, or raise NotEnoughLabelsError.

    `split` may be `all`, or None for the default of `evaluate`.
    """
    task_spec = TASK_SPECS[models[0].config.task]
    is_predicted = _build_prediction_filter(snapshot, models, labelled)
    split = split or _choose_split(snapshot, models, labelled.filter(is_predicted))
    samples = labelled.filter((pl.col("split") == split) | (split == "all"))
    samples, excluded = drop_unusable(snapshot, samples, label_set, requires_class_label=task_spec.has_class_label)
    if samples.is_empty():
        raise NotEnoughLabelsError(
            f"No selected sample of {snapshot.dataset!r} has {task_spec.description} in the split {split!r}. "
            + (f"Excluded: {describe_exclusions(excluded)}. " if excluded else "")
            + "Label some, or pass another --split."
        )
    predicted = samples.filter(is_predicted)
    if predicted.is_empty():
        names = " and ".join(model.id for model in models if not model.has_weights)
        raise NotEnoughLabelsError(
            f"None of the {len(samples):,} labelled samples in the split {split!r} of {snapshot.dataset!r} has "
            f"predictions from {names}. Import some, or pass another --split."
        )
    unexposed = predicted
    for model in models if split != "train" else ():
        unexposed = _drop_exposed_samples(snapshot, model, split, unexposed)
    return ScoredSamples(unexposed, split, excluded, len(predicted) - len(unexposed), len(samples) - len(predicted))


def _build_prediction_filter(snapshot: Snapshot, models: Sequence[Model], samples: pl.DataFrame) -> pl.Expr:
    """Return a predicate that is false for those of `samples` that an imported one of `models` has not predicted."""
    ids = samples.select("id")
    unpredicted = [find_unpredicted_samples(snapshot, model.id, ids) for model in models if not model.has_weights]
    return ~pl.col("id").is_in(pl.concat([ids.clear(), *unpredicted])["id"].implode())


def _choose_split(snapshot: Snapshot, models: Sequence[Model], predicted: pl.DataFrame) -> str:
    """Return test for a model's own data set. An imported model may have predictions only for val, or for neither."""
    if all(model.dataset != snapshot.dataset for model in models):
        return "all"
    if all(model.has_weights for model in models):
        return "test"
    return next((split for split in ("test", "val") if (predicted["split"] == split).any()), "all")


def _drop_exposed_samples(snapshot: Snapshot, model: Model, split: str, samples: pl.DataFrame) -> pl.DataFrame:
    if not model.has_weights:
        return samples
    fitted_images = add_near_duplicates(snapshot, load_model_images(snapshot, model.id), samples)
    unexposed_samples = samples.filter(~is_exposed(snapshot, fitted_images))
    if unexposed_samples.is_empty():
        raise NotEnoughLabelsError(
            f"{model.id} cannot be scored on the split {split!r} of {snapshot.dataset!r}: it or its encoder was fitted "
            f"on the group of each of the {len(samples):,} selected samples. Train again on the current splits, "
            "or label samples of other groups."
        )
    return unexposed_samples
