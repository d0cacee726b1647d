"""Measures the effect of cleaning on a linear probe, on holdout labels that the cleaning has not changed."""

from dataclasses import dataclass, replace

import polars as pl

from siftlake.errors import NotEnoughLabelsError
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS, encode_categories
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.training.linear_probe import fit_pool_probe
from siftlake.training.metrics.base import compute_paired_interval
from siftlake.training.metrics.classification import compute_macro_f1


@dataclass(frozen=True)
class CleaningEffect:
    samples: int  # labelled samples in the split
    before: float  # the accuracy of a probe trained on all of the annotators' labels
    after: float  # the accuracy of a probe trained on the cleaned labels
    low: float  # the lower end of the 95% interval of `after` - `before`
    high: float  # the upper end
    macro_f1_before: float  # the macro F1 of the first probe
    macro_f1_after: float  # the macro F1 of the second probe


@dataclass(frozen=True)
class ObjectCleaningEffect:
    task: str  # detect or segment
    split: str  # val or test
    metric: str  # the name of the score
    samples: int  # annotated samples that were scored
    before: float  # the score of a light head trained on the annotators' boxes or masks
    after: float  # its score when it is trained on the cleaned ones
    low: float  # the lower end of the 95% interval of `after` - `before`
    high: float  # the upper end


def measure_effect(pool: EmbeddingPool, verdicts: pl.DataFrame, seed: int) -> dict[str, CleaningEffect]:
    """Compare probes that are fitted on the annotators' labels in `pool` before and after `verdicts` are applied.

    Returns the effect by holdout split; nothing if there are no holdout labels, or no training label would change.
    """
    is_holdout = pool.compute_mask(pl.col("split").is_in(HOLDOUT_SPLITS) & pl.col("label").is_not_null())
    replacements = verdicts.filter(pl.col("action").is_in(["consensus", "relabel"]))
    replacements = replacements.sort("action").unique("sample_id", keep="last")  # `relabel` overrides `consensus`
    is_withheld = pl.col("id").is_in(verdicts.filter(action="withhold")["sample_id"].implode())
    original = pool.samples.with_columns(withheld=False)
    cleaned = original.update(replacements.select(id="sample_id", label="suggestion"), on="id")
    cleaned = cleaned.with_columns(withheld=is_withheld)
    if not is_holdout.any() or cleaned.filter("trainable").equals(original.filter("trainable")):
        return {}
    try:
        probes = [fit_pool_probe(replace(pool, samples=samples), seed) for samples in (original, cleaned)]
    except NotEnoughLabelsError:
        return {}
    before, after = (
        classes[probe.predict_probabilities(pool.vectors[is_holdout]).argmax(axis=1)] for probe, classes in probes
    )
    predictions = original.filter(is_holdout).with_columns(before=before, after=after).sort("split", descending=True)
    return {
        str(split): _compare_predictions(rows) for (split,), rows in predictions.group_by("split", maintain_order=True)
    }


def _compare_predictions(rows: pl.DataFrame) -> CleaningEffect:
    """`rows` has `group_id`, the true `label`, and the predicted classes `before` and `after`."""
    labels, before, after = encode_categories(pl.concat([rows["label"], rows["before"], rows["after"]])).reshape(3, -1)
    is_correct_before, is_correct_after = before == labels, after == labels
    low, high = compute_paired_interval(is_correct_before, is_correct_after, encode_categories(rows["group_id"]))
    return CleaningEffect(
        samples=len(rows),
        before=float(is_correct_before.mean()),
        after=float(is_correct_after.mean()),
        low=low,
        high=high,
        macro_f1_before=compute_macro_f1(labels, before),
        macro_f1_after=compute_macro_f1(labels, after),
    )
