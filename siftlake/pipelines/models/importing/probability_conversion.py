"""Conversion of a matrix of probabilities to the predictions of a classifier or a tagger."""

from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from siftlake.errors import SiftlakeError
from siftlake.formats.tables.probability_table import SUM_TOLERANCE, ClassProbabilities
from siftlake.pipelines.models.importing.class_matching import ClassMatcher
from siftlake.pipelines.models.importing.prediction_set import PredictionSet
from siftlake.tasks import CLASSIFY
from siftlake.training.runtime import ModelConfig


def convert_probabilities(
    probabilities: ClassProbabilities, task: str, format_name: str, threshold: float | None, matcher: ClassMatcher
) -> PredictionSet:
    """Return the predictions of `probabilities`, whose rows all have a `sample_id`. `threshold` applies to tags."""
    sample_ids, values = _drop_repeated_rows(probabilities)
    names = _name_columns(probabilities, task, matcher)
    is_partial = task == CLASSIFY and not probabilities.is_complete
    other_names = [info.label for info in matcher.declared] or matcher.list_current_names(task) if is_partial else []
    spellings = matcher.spell_names([*names, *other_names])
    classes = list(dict.fromkeys(spellings.values()))
    merged = np.zeros((len(values), len(classes)))
    for name, column in zip(names, values.T, strict=True):
        target = merged[:, classes.index(spellings[name])]
        (np.add if task == CLASSIFY else np.maximum)(target, column, out=target)
    if task == CLASSIFY and len(classes) < 2:
        raise SiftlakeError(f"The predictions have only the class {classes[0]!r}. Pass --classes with all the classes.")
    if is_partial:
        merged = _distribute_remainder(merged, len(names) == 1 and len(classes) == 2)
    matcher.report.digest.update(merged.tobytes() + repr(sample_ids).encode())

    config = ModelConfig.create_square(task, classes, 0)
    config = config if threshold is None else replace(config, threshold=threshold)
    is_predicted = merged == merged.max(axis=1, keepdims=True) if task == CLASSIFY else merged >= config.threshold
    return PredictionSet(
        task=task,
        format=format_name,
        classes=classes,
        class_counts=Counter(dict(zip(classes, is_predicted.sum(axis=0).tolist(), strict=True))),
        sample_ids=sample_ids,
        load_prediction=lambda index: config.decode_outputs([merged[index : index + 1]], (0, 0)),
    )


def _drop_repeated_rows(probabilities: ClassProbabilities) -> tuple[list[str], NDArray[np.float64]]:
    rows = probabilities.rows.with_row_index("row_index")
    first_indices = rows.select(pl.col("row_index").min().over("sample_id")).to_series().to_numpy()
    if len(conflicts := np.flatnonzero((probabilities.values != probabilities.values[first_indices]).any(axis=1))):
        raise SiftlakeError(f"{rows['name'][int(conflicts[0])]!r} has two different predictions. Keep one of them.")
    is_first = rows["sample_id"].is_first_distinct()
    return rows["sample_id"].filter(is_first).to_list(), probabilities.values[is_first.to_numpy()]


def _name_columns(probabilities: ClassProbabilities, task: str, matcher: ClassMatcher) -> list[str]:
    """Return the class name of each column, which may be headed by a class id."""
    labels = probabilities.classes
    if not all(map(str.isdecimal, labels)):
        return labels
    is_numbered = set(labels) == set(map(str, range(len(labels))))
    names = matcher.name_channels(task, labels) if is_numbered else matcher.name_category_ids(task, labels)
    return [names.get(label, label) for label in labels]


def _distribute_remainder(values: NDArray[np.float64], is_binary: bool) -> NDArray[np.float64]:
    """Share each row's missing probability equally among its unlisted classes.

    They stay below the listed ones, except beside the single column of a binary classifier.
    """
    sums = values.sum(axis=1, keepdims=True)
    if sums.max(initial=0) > 1 + SUM_TOLERANCE:
        raise SiftlakeError(
            f"The scores of one sample in the table sum to {sums.max():g}, so they are not the probabilities of "
            "exclusive classes. Pass --task tag for independent ones."
        )
    is_unlisted = np.broadcast_to([False, True], values.shape) if is_binary else values == 0
    shares = (1 - sums).clip(min=0) / is_unlisted.sum(axis=1, keepdims=True).clip(min=1)
    if not is_binary:
        shares = np.minimum(shares, 0.999 * np.where(is_unlisted, 1, values).min(axis=1, keepdims=True))
    return np.where(is_unlisted, shares, values)
