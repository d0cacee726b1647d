"""`accept`: store proposals, or the classifier's confident predictions, as labels whose source is the model."""

from dataclasses import dataclass, replace

import polars as pl

from siftlake.active.stopping_criteria import ErrorBound, compute_error_bounds, compute_min_holdout_size
from siftlake.commands.active import PROPOSAL_SOURCES, AcceptOptions
from siftlake.commands.definition import define_command
from siftlake.errors import SiftlakeError, get_choice
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake, LakeLike
from siftlake.lake.writing import DatasetOutcome
from siftlake.pipelines.datasets.dataset_scope import (
    begin_selection_run,
    build_selection_filter,
    build_unbiased_val_filter,
    encode_categories,
    load_samples,
    open_dataset,
)
from siftlake.pipelines.models.exposure import is_exposed
from siftlake.pipelines.models.fitted_images import load_model_images
from siftlake.pipelines.models.loading import find_model, get_current_model_ids
from siftlake.pipelines.proposals.acceptance import DecisionCounts, decide_proposals
from siftlake.tasks import CLASSIFY, DETECT, SEGMENT


@dataclass(frozen=True, kw_only=True)
class AcceptResult(DatasetOutcome):
    ok: bool  # whether any confidence threshold meets the error rate; always true for proposals
    dry_run: bool  # whether writing was turned off
    proposals: DecisionCounts | None = None  # for proposals; the following fields are for a classifier
    model: str | None = None  # the id of the model whose predictions were considered
    unlabelled: int = 0  # predicted training samples that have no human label and are not queued or skipped
    accepted: int = 0  # predictions at or above the threshold
    classes: dict[str, int] | None = None  # class -> accepted predictions
    bound: ErrorBound | None = None  # the bound that was used, or else the lowest
    held_out: int = 0  # val samples on which the error rate was measured
    needed: int = 0  # the minimum number of val labels that could meet the error rate


def validate_accept_options(options: AcceptOptions) -> None:
    if not 0 < options.error < 1:
        raise SiftlakeError(f"--error must be a fraction between 0 and 1, such as 0.05, not {options.error}.")
    get_choice("--from", options.source, dict.fromkeys(PROPOSAL_SOURCES))
    if options.task is not None:
        get_choice("--task", options.task, dict.fromkeys((DETECT, SEGMENT)))
    if (options.reject or options.task) and options.source == "classes":
        raise SiftlakeError("--reject and --task apply to proposals. Add --from boxes or --from frames.")


@define_command(AcceptOptions, validate_accept_options)
def accept(lake: LakeLike, options: AcceptOptions) -> AcceptResult:
    """Store the proposals from boxes or frames, or the current classifier's most confident predictions, as labels.

    Nothing is accepted in val or test. A classifier's confidence threshold is the lowest at which the val split shows,
    with 95% confidence, that the error rate of the accepted labels is at most `error`. If no threshold does, nothing is
    written and `ok` is False.
    """
    lake, dataset = open_dataset(lake, options.dataset, options.where)
    if options.source == "classes":
        return _accept_classes(lake, dataset, options)
    settings = {
        name: getattr(options, name) for name in ("source", "task", "reject", "annotator", "where", "label_set")
    }
    with begin_selection_run(lake, "accept", dataset, settings, ("proposals",), options.progress) as run:
        counts = decide_proposals(run, options)
        return run.finish(AcceptResult(dataset=dataset, ok=True, dry_run=options.dry_run, proposals=counts))


def _accept_classes(lake: Lake, dataset: str, options: AcceptOptions) -> AcceptResult:
    where, label_set = options.where, options.label_set
    settings = {"error": options.error, "where": where, "label_set": label_set}
    with begin_selection_run(lake, "accept", dataset, settings, ("models", "outputs")) as run:
        snapshot = run.get_snapshot()
        _check_for_forgotten_source(snapshot, label_set)
        model = find_model(snapshot, None, CLASSIFY, label_set, "cpu")
        if not model.has_weights:
            raise SiftlakeError(
                f"The current classifier {model.id} is imported and may have been trained on val, so its error rate "
                "cannot be bounded. Run `siftlake train` first."
            )
        samples = load_samples(snapshot, label_set).filter(build_selection_filter(snapshot, where))
        samples = samples.join(_load_predictions(snapshot, model.id, label_set), on="id")
        val_samples = samples.filter(
            build_unbiased_val_filter(snapshot, label_set), ~is_exposed(snapshot, load_model_images(snapshot, model.id))
        )
        candidates = samples.filter(pl.col("label").is_null(), ~pl.col("is_queued_or_skipped"), split="train")
        if candidates.is_empty():
            raise SiftlakeError(
                "No unlabelled training sample has a prediction. If there are any, run `siftlake predict`."
            )
        bound = _select_error_bound(candidates, val_samples, options.error)
        result = AcceptResult(
            dataset=dataset,
            ok=bool(bound and bound.error <= options.error),
            dry_run=options.dry_run,
            model=model.id,
            unlabelled=len(candidates),
            bound=bound,
            held_out=len(val_samples),
            needed=compute_min_holdout_size(options.error),
        )
        if not (bound and result.ok):
            return result
        accepted = candidates.filter(pl.col("confidence") >= bound.confidence)
        if not options.dry_run:
            provenance = {"label_set": pl.lit(label_set), "source": pl.lit("model"), "origin": pl.lit(model.id)}
            changed = accepted.filter(pl.col("predicted_label").ne_missing(pl.col("stored_label")))
            run.write("labels", changed.select(sample_id="id", label="predicted_label", **provenance))
        class_counts = dict(accepted["predicted_label"].value_counts().sort("predicted_label").iter_rows())
        return run.finish(replace(result, accepted=len(accepted), classes=class_counts))


def _check_for_forgotten_source(snapshot: Snapshot, label_set: str) -> None:
    """Raise SiftlakeError if there is no classifier, but there are proposals."""
    if snapshot.list_writes("proposals") and CLASSIFY not in get_current_model_ids(snapshot, label_set):
        raise SiftlakeError(
            f"The label set {label_set!r} has no classifier. To accept proposals, pass --from boxes or --from frames."
        )


def _load_predictions(snapshot: Snapshot, model_id: str, label_set: str) -> pl.DataFrame:
    return snapshot.query_frame(
        """
        SELECT sample_id AS id, p.label AS predicted_label, confidence, l.label AS stored_label,
               id IN (SELECT sample_id FROM queue WHERE label_set = $2
                      UNION ALL SELECT sample_id FROM skips WHERE coalesce(label_set = $2, true))
               AS is_queued_or_skipped
        FROM predictions p LEFT JOIN _class_labels l USING (sample_id, label_set) WHERE model = $1""",
        model_id,
        label_set,
    )


def _select_error_bound(candidates: pl.DataFrame, val_samples: pl.DataFrame, max_error: float) -> ErrorBound | None:
    """Return the bound with the lowest threshold that meets `max_error`, or else the one with the lowest error."""
    bounds = compute_error_bounds(
        candidates["confidence"].to_numpy(),
        val_samples["confidence"].to_numpy(),
        (val_samples["predicted_label"] != val_samples["given"]).to_numpy(),
        encode_categories(val_samples["group_id"]),
    )
    lowest_bound = min(bounds, key=lambda bound: bound.error, default=None)
    return next((bound for bound in bounds if bound.error <= max_error), lowest_bound)
