"""An annotator's queue: its samples, each with the model's prediction as a starting point."""

import json
import re
from functools import partial
from typing import Any

import msgspec
import polars as pl

from siftlake.dashboards.services.dataset_view import DatasetView, SamplePreview, build_id_filter
from siftlake.dashboards.services.proposals import load_proposed_annotations
from siftlake.formats.annotations.schema import NO_TAGS
from siftlake.lake.schema import IMPORTED_ARCHITECTURE
from siftlake.lake.snapshot import Snapshot
from siftlake.media.mask import RunLengthMask
from siftlake.pipelines.active.select import select
from siftlake.pipelines.datasets.annotation_loading import load_class_map, load_mask
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS
from siftlake.pipelines.training.training_data import MIN_ANNOTATED_IMAGES
from siftlake.tasks import DETECT, SEGMENT, TASK_SPECS

QUEUE_QUERY = """
    SELECT sample_id AS id, reason, suggestion, confidence FROM queue
    ANTI JOIN (FROM _last_picks WHERE task <> $3) USING (sample_id, label_set)
    WHERE label_set = $1 AND annotator = $2 ORDER BY round, rank"""
CURRENT_MODELS_QUERY = """
    SELECT m.id, task, architecture FROM models m JOIN _runs r ON r.id = m.run
    WHERE current AND label_set = ? ORDER BY seq DESC"""
PREDICTED_PICKS_QUERY = """
    SELECT sample_id AS id FROM _model_outputs SEMI JOIN (FROM _picks WHERE label_set = ?) USING (sample_id)
    WHERE model = ?"""
# Imported boxes are stored unclipped, and may have no area.
PREDICTED_BOXES_QUERY = """
    FROM (
        SELECT sample_id, label, greatest(p.x1, 0) AS x1, greatest(p.y1, 0) AS y1, least(p.x2, width) AS x2,
               least(p.y2, height) AS y2, outline::VARCHAR AS outline
        FROM predicted_boxes p JOIN (FROM _present SEMI JOIN requested USING (id)) ON id = sample_id
        WHERE confident AND model = ? ORDER BY box_index
    ) WHERE x1 < x2 AND y1 < y2"""
PREDICTED_MASK_QUERY = """
    SELECT mask, classes FROM predictions p JOIN models m ON m.id = model
    WHERE sample_id = ? AND p.label_set = ? AND p.task = 'segment' """


def load_queue(view: DatasetView, annotator: str, task: str) -> pl.DataFrame:
    """Return the picks of `annotator` that await an annotation for `task`, in order."""
    return view.query_frame(QUEUE_QUERY, annotator, task)


def refill_queue(
    view: DatasetView, annotator: str, task: str, batch_size: int, reserved_ids: list[str], **options: Any
) -> None:
    """Bring the annotator's queue to `batch_size` samples. `options` go to `select`.

    Samples of `reserved_ids` are picked only if there is no other.
    """
    select_batch = partial(select, n=batch_size, annotator=annotator, top_up=True, task=task, **options, **view.scope)
    can_exclude = 0 < len(reserved_ids) < len(view.load_table())  # `where` must match a sample
    if not (can_exclude and select_batch(where=f"NOT ({build_id_filter(reserved_ids)})").waiting):
        select_batch()
    view.reader.refresh()


def list_unpredicted_ids(view: DatasetView, queue: pl.DataFrame, task: str) -> list[str]:
    """Return the samples of `queue` whose boxes or mask the current model of `task` has not predicted yet."""
    model_id, architecture = _find_current_model(view, task)
    if not TASK_SPECS[task].is_spatial or model_id is None or architecture == IMPORTED_ARCHITECTURE:
        return []
    return queue.join(view.query_frame(PREDICTED_PICKS_QUERY, model_id), on="id", how="anti")["id"].to_list()


def predict_samples(view: DatasetView, sample_ids: list[str], task: str) -> None:
    from siftlake.pipelines.models.predict import predict

    predict(model=_find_current_model(view, task)[0], where=build_id_filter(sample_ids), **view.scope)
    view.reader.refresh()


def _find_current_model(view: DatasetView, task: str) -> tuple[str | None, str | None]:
    """Return the id and architecture of the newest current model that predicts the annotations of `task`, if any."""
    for model_id, model_task, architecture in view.query_frame(CURRENT_MODELS_QUERY).iter_rows():
        if TASK_SPECS[model_task].annotation_task == task:
            return model_id, architecture
    return None, None


def can_train_network(view: DatasetView) -> bool:
    """Return whether enough training images have boxes or masks."""
    return len(view.load_table().drop_nulls("drawn").filter(split="train")) >= MIN_ANNOTATED_IMAGES


def load_queue_previews(view: DatasetView, queue: pl.DataFrame, task: str) -> list[SamplePreview]:
    """Return the previews of the samples in `queue`, each with its queue columns and any predicted boxes.

    `review` is true if the sample is already annotated. Val and test samples get no prediction, so that the model is
    never scored against its own output. A proposal does not come from that model, and is shown in every split;
    `proposal` is then the id of its run.
    """
    spec = TASK_SPECS[task]
    previews = view.load_previews(queue["id"].to_list())
    queue_rows = queue.rows_by_key("id", named=True, unique=True)
    predicted_boxes = load_predicted_boxes(view, queue) if spec.has_boxes else {}
    proposals = load_proposed_annotations(view, queue["id"].to_list(), task)
    for preview in previews:
        is_annotated = preview["drawn"] is not None if spec.is_spatial else has_human_label(preview)
        preview |= queue_rows[preview["id"]] | {"review": is_annotated}
        if spec.has_tags:
            preview |= _get_initial_tags(preview)
        if preview["split"] in HOLDOUT_SPLITS:
            preview["suggestion"] = None
        elif preview.get("boxes") is None and preview["id"] in predicted_boxes:
            preview |= {"boxes": predicted_boxes[preview["id"]], "has_predicted_boxes": True}
        if proposal := proposals.get(preview["id"]):
            preview |= {"boxes": msgspec.to_builtins(proposal.shapes), "proposal": proposal.run}
    return previews


def _get_initial_tags(preview: SamplePreview) -> SamplePreview:
    """Return the stored `tags`, and the `suggested_tags` that the editor starts with if there are none."""
    tags, predicted_tags = (
        names and [name for name in names if name != NO_TAGS] for names in (preview["tags"], preview["predicted_tags"])
    )
    suggestion = preview.get("suggestion") or ""
    # The probe that picked the sample is newer than the current model. A pick without a task has a class instead.
    suggested_tags = json.loads(suggestion) if re.fullmatch(r'\[(".*")?\]', suggestion) else predicted_tags
    is_held_out = preview["split"] in HOLDOUT_SPLITS
    return {"tags": tags, "suggested_tags": None if is_held_out else suggested_tags, "review": tags is not None}


def load_predicted_boxes(view: DatasetView, samples: pl.DataFrame) -> dict[str, list[dict[str, Any]]]:
    """Return the current detector's boxes for each `id` of `samples` that has any."""
    model_id, _ = _find_current_model(view, DETECT)
    rows = view.read_snapshot(
        lambda snapshot: snapshot.query_frame(PREDICTED_BOXES_QUERY, model_id, requested=samples.select("id"))
    )
    return rows.rows_by_key("sample_id", named=True)


def has_human_label(sample: SamplePreview) -> bool:
    return sample["source"] not in (None, "model")


def load_initial_mask(view: DatasetView, sample_id: str) -> RunLengthMask | None:
    """Return the sample's proposed or current mask. Without one, return the predicted mask, except in val and test."""
    annotation = view.load_annotations([sample_id])[sample_id]
    proposal = load_proposed_annotations(view, [sample_id], SEGMENT).get(sample_id)
    if mask := (proposal or annotation).mask:
        return RunLengthMask.from_values(mask.load(), mask.legend)

    def load_predicted_mask(snapshot: Snapshot) -> RunLengthMask | None:
        rows = snapshot.query_frame(PREDICTED_MASK_QUERY, sample_id, view.label_set)
        if rows.is_empty():
            return None
        mask_uri, classes = rows.row(0)
        class_map = load_class_map(snapshot, view.label_set)
        legend = {value: class_map.get(label, label) for value, label in enumerate(classes)}
        return RunLengthMask.from_values(load_mask(mask_uri), legend)

    return None if annotation.split in HOLDOUT_SPLITS else view.read_snapshot(load_predicted_mask)
