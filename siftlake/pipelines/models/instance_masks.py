"""Scoring a detector's outlines against those of the ground truth, as COCO's `segm` evaluation does."""

from dataclasses import replace

from siftlake.pipelines.models.evaluator import Evaluation
from siftlake.tasks import DETECT, INSTANCE
from siftlake.training.metrics import detection, instance


def attach_instance_masks(evaluation: Evaluation) -> Evaluation | None:
    """Return a detector's `evaluation` with mask IoU in place of box IoU, or None unless both sides have outlines."""
    config = evaluation.evaluator.config
    if config.task != DETECT or not any(record.prediction.outlines for record in evaluation.records):
        return None
    targets = replace(evaluation.evaluator.targets, task=INSTANCE)
    records_by_row = {
        row: instance.compute_sample_metrics(targets.get_target(row), record.prediction, config)
        for row, record in zip(evaluation.samples["row"], evaluation.records, strict=True)
    }
    has_outlines = detection.count_outlines(list(records_by_row.values()))
    return replace(evaluation, records_by_row=records_by_row) if has_outlines else None
