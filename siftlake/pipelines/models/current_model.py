"""Which model is current and why, and its predictions on the held-out samples that it may be scored on."""

import polars as pl

from siftlake.lake.runs import RunRecord
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.annotation_loading import load_class_map
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS
from siftlake.pipelines.models.exposure import is_exposed
from siftlake.pipelines.models.fitted_images import load_model_images
from siftlake.pipelines.models.loading import get_current_model_ids
from siftlake.tasks import CLASSIFY


def describe_current_models(snapshot: Snapshot, label_set: str) -> dict[str, str]:
    """Return, for each task with a model for `label_set`, the statement of which model is current and why."""
    models = snapshot.query_frame(
        "SELECT id, task, current, run FROM models WHERE label_set = ? ORDER BY task", label_set
    )
    decisions = {}
    for model_id, task, _, _ in models.filter("current").iter_rows():
        run_ids = set(models.filter(task=task)["run"])
        decisions[task] = _find_decision([record for record in snapshot.runs if record.id in run_ids], model_id)
    return decisions


def _find_decision(records: list[RunRecord], model_id: str) -> str:
    """Return the last decision for `model_id`. Releases up to 0.4.0 stored only the two scores that they compared."""
    for record in reversed(records):
        if record.outcome.get("current_model") == model_id:
            return str(record.outcome["decision"])
        comparison = record.outcome.get("contest") or {}
        if comparison.get("model") == model_id and not record.outcome["current"]:
            return (
                f"{model_id} is current: an earlier release kept it over {record.id} by its val score "
                f"({comparison['theirs']:.1%} against {comparison['ours']:.1%} on {comparison['samples']:,} samples), "
                "without a significance test. Run `siftlake train` to decide again."
            )
    return f"{model_id} is current: it is the last model that was promoted."


def load_held_out_predictions(snapshot: Snapshot, label_set: str) -> pl.DataFrame:
    """Return the real, labelled val and test samples with the current classifier's predictions, most confident first.

    The columns are `id`, `split`, `group_id`, `label`, and:

    - `predicted`: the predicted class, or null for a sample that has no stored prediction;
    - `exposed`: whether the model was fitted on the sample's group, so that it must not be scored;
    - `is_commonest`: whether `label` is the majority class of training, or null if the model did not record that.

    The result is empty if there is no classifier.
    """
    query = """
        SELECT id, split, group_id, l.label, p.label AS predicted
        FROM samples JOIN (FROM _class_labels WHERE label_set = $1 AND source <> 'model') l ON l.sample_id = id
        LEFT JOIN (FROM predictions WHERE label_set = $1 AND task = $3) p ON p.sample_id = id
        WHERE split IN $2 AND NOT synthetic ORDER BY confidence DESC, id"""
    samples = snapshot.query_frame(query, label_set, list(HOLDOUT_SPLITS), CLASSIFY)
    model_id = get_current_model_ids(snapshot, label_set).get(CLASSIFY)
    if not model_id:
        return samples.with_columns(exposed=False, is_commonest=False).clear()
    majority_class = snapshot.query_value("SELECT max(commonest) FROM _model_cards WHERE run = ?", model_id)
    majority_class = load_class_map(snapshot, label_set).get(majority_class, majority_class)
    return samples.with_columns(
        exposed=is_exposed(snapshot, load_model_images(snapshot, model_id)),
        is_commonest=pl.col("label") == pl.lit(majority_class, pl.String),
    )
