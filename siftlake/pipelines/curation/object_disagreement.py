"""Compares boxes or masks with a light head's out-of-fold predictions, or with another model's stored ones."""

import hashlib
import io
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from siftlake.arrays import FOLD_COUNT
from siftlake.cache_files import load_arrays, save_arrays
from siftlake.curation.objects.schema import AnnotatedImage, Finding
from siftlake.lake.queries import get_active_encoder
from siftlake.lake.runs import get_table_versions
from siftlake.lake.schema import OBJECT_CORRECTION
from siftlake.lake.snapshot import Snapshot
from siftlake.parallel import map_in_threads
from siftlake.pipelines.curation.box_ground_truth import BoxGroundTruth
from siftlake.pipelines.curation.mask_ground_truth import MaskGroundTruth
from siftlake.pipelines.curation.object_images import HeadInputLoader, select_fitted_rows
from siftlake.pipelines.datasets.annotation_loading import load_class_map
from siftlake.pipelines.datasets.feature_maps import FeatureMapsUnavailableError
from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.stored_predictions import load_stored_predictions
from siftlake.progress import Progress, track_progress
from siftlake.version import VERSION

MIN_IMAGE_COUNT = 20  # with an object, in at least as many groups as there are folds
MAX_SCORE = 0.999  # a score of 1 is reserved for the checks that need no model
IS_NOT_TEST = pl.col("split").ne_missing("test")
TOO_FEW_REASON = (
    f"are too few to learn from (it needs {MIN_IMAGE_COUNT} with objects in {FOLD_COUNT} groups outside test)"
)

type GroundTruth = BoxGroundTruth | MaskGroundTruth
type IndexedImages = Iterator[tuple[int, AnnotatedImage]]


@dataclass(frozen=True)
class ObjectComparison:
    """The result for one task and one model."""

    issues: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=OBJECT_CORRECTION))
    sensitivities: dict[str, float] = field(default_factory=dict)  # kind -> the fraction of simulated errors found
    unchecked_ids: dict[str, list[str]] = field(default_factory=dict)  # a reason that follows a count -> sample ids

    @classmethod
    def create_unchecked(cls, ground_truth: GroundTruth, reason: str) -> "ObjectComparison":
        return cls(unchecked_ids={reason: ground_truth.samples["id"].to_list()})


def compare_with_head(
    snapshot: Snapshot, ground_truth: GroundTruth, label_set: str, seed: int, progress: Progress
) -> ObjectComparison:
    """Train a head for each fold on the samples outside test, and check all samples. The result is cached."""
    encoder = get_active_encoder(snapshot)
    if encoder is None:
        return ObjectComparison.create_unchecked(ground_truth, "have no feature map (run `siftlake embed`)")
    loader = HeadInputLoader(snapshot, ground_truth.samples, ground_truth.image_side, ground_truth.get_target)
    cache = _ComparisonCache(snapshot, ground_truth, label_set, None, (encoder.key, seed))
    if cached := cache.load():
        return cached
    try:
        comparison = _run_check(
            ground_truth,
            loader.iterate_images,
            lambda images: ground_truth.fit_head(images, FOLD_COUNT, seed),
            IS_NOT_TEST,
            "cannot be read (run `siftlake check`)",
            seed,
            progress,
        )
    except FeatureMapsUnavailableError:
        reason = "have no feature map (run `siftlake embed --encoder` with a timm model)"
        return ObjectComparison.create_unchecked(ground_truth, reason)
    if not loader.skipped:
        cache.save(comparison)
    return comparison


def compare_with_model(
    snapshot: Snapshot, ground_truth: GroundTruth, model: Model, label_set: str, seed: int, progress: Progress
) -> ObjectComparison:
    """Check the samples for which `model` has a stored prediction. The result is cached.

    If too few of them are outside test, the scores are calibrated on the test samples and only those are checked, so
    that no test label affects training.
    """
    cache = _ComparisonCache(snapshot, ground_truth, label_set, model.id, seed)
    if cached := cache.load():
        return cached
    samples = ground_truth.samples
    renames = load_class_map(snapshot, label_set)
    indices_by_name = {name: index for index, name in enumerate(ground_truth.classes)}
    class_indices = np.array([indices_by_name.get(renames.get(name, name), -1) for name in model.config.classes])
    predicted_ids = snapshot.query_frame("SELECT sample_id FROM _model_outputs WHERE model = ?", model.id).to_series()
    is_predicted = pl.col("id").is_in(predicted_ids.implode())
    is_test_only = not has_enough_images(samples.filter(is_predicted, IS_NOT_TEST))

    def iterate_images(rows: Sequence[int]) -> IndexedImages:
        rows = [row for row in rows if not is_test_only or samples["split"][row] == "test"]
        for index, prediction in load_stored_predictions(snapshot, model, samples[rows]) if rows else ():
            row = rows[index]
            converted = ground_truth.convert_prediction(row, prediction, class_indices)
            yield row, AnnotatedImage(ground_truth.get_target(row), samples["fold"][row], prediction=converted)

    comparison = _run_check(
        ground_truth,
        iterate_images,
        lambda _: ground_truth.read_prediction,
        is_predicted & (~IS_NOT_TEST if is_test_only else IS_NOT_TEST),
        f"have no prediction from {model.id}",
        seed,
        progress,
    )
    cache.save(comparison)
    return comparison


def has_enough_images(samples: pl.DataFrame) -> bool:
    """Return whether a model can be fitted on `samples`, which have `has_objects` and `fold_group`."""
    with_objects = samples.filter("has_objects")
    return len(with_objects) >= MIN_IMAGE_COUNT and with_objects["fold_group"].n_unique() >= FOLD_COUNT


def _run_check(
    ground_truth: GroundTruth,
    iterate_images: Callable[[Sequence[int]], IndexedImages],
    create_predictor: Callable[[list[AnnotatedImage]], Callable[[AnnotatedImage], Any]],
    is_fitted: pl.Expr,
    absence_reason: str,
    seed: int,
    progress: Progress,
) -> ObjectComparison:
    """Fit on a bounded subset of the images in memory, then stream the others."""
    samples = ground_truth.samples
    fitted_rows = select_fitted_rows(samples, is_fitted, seed)
    if not has_enough_images(samples[fitted_rows]):
        return ObjectComparison.create_unchecked(ground_truth, TOO_FEW_REASON)
    progress("Learning the annotations", 0, 0)
    fitted = dict(iterate_images(fitted_rows))
    if not has_enough_images(samples[list(fitted)]):
        return ObjectComparison.create_unchecked(ground_truth, absence_reason)
    predict = create_predictor(list(fitted.values()))
    check: Any
    check, evidence = ground_truth.fit_check(list(fitted.values()), predict, seed)

    def check_image(indexed_image: tuple[int, AnnotatedImage]) -> tuple[int, list[Finding]]:
        row, image = indexed_image
        return row, check.find_errors(check.collect_evidence(image, predict(image)))

    other_images = iterate_images(sorted(set(range(len(samples))) - fitted.keys()))
    results = chain(
        zip(fitted, map(check.find_errors, evidence), strict=True), map_in_threads(check_image, other_images, 4)
    )
    findings = dict(track_progress(results, "Checking boxes and masks", len(samples), progress))
    unchecked_ids = [sample_id for row, sample_id in enumerate(samples["id"]) if row not in findings]
    issues = _build_issues(ground_truth, findings)
    return ObjectComparison(issues, check.get_sensitivities(), {absence_reason: unchecked_ids})


def _build_issues(ground_truth: GroundTruth, findings: dict[int, list[Finding]]) -> pl.DataFrame:
    def get_name(class_index: int | None) -> str | None:
        return None if class_index is None else ground_truth.classes[class_index]

    rows = [
        {
            "sample_id": ground_truth.samples["id"][row],
            "task": ground_truth.task,
            "kind": finding.kind,
            "score": min(finding.score, MAX_SCORE),
            "label": get_name(finding.label),
            "suggested_label": get_name(finding.suggested_label),
            **columns,
        }
        for row, image_findings in findings.items()
        for finding in image_findings
        if (columns := ground_truth.describe_finding(row, finding))
    ]
    return pl.DataFrame(rows, OBJECT_CORRECTION)


class _ComparisonCache:
    """A file with the last result for one task and model, so that `audit`, `clean` and `validate` compute it once."""

    def __init__(
        self, snapshot: Snapshot, ground_truth: GroundTruth, label_set: str, model_id: str | None, settings: object
    ) -> None:
        name = hashlib.sha256(repr((snapshot.dataset, label_set, ground_truth.task, model_id)).encode()).hexdigest()
        self._path = snapshot.lake.root / "cache" / f"object-issues-{name[:16]}.npz"
        self._is_writable = not snapshot.lake.overlay
        versions = get_table_versions(snapshot.runs, snapshot.dataset, ["annotations", "class_maps"])
        prediction_versions = model_id and get_table_versions(snapshot.runs, None, ["outputs"])
        samples = ground_truth.samples.select("id", "content_hash", "fold", IS_NOT_TEST).write_csv()
        self._digest = hashlib.sha256(repr((VERSION, settings, versions, prediction_versions, samples)).encode())

    def load(self) -> ObjectComparison | None:
        stored = load_arrays(self._path)
        if str(stored.get("digest")) != self._digest.hexdigest():
            return None
        return ObjectComparison(pl.read_parquet(stored["issues"].tobytes()), *json.loads(stored["details"].tobytes()))

    def save(self, comparison: ObjectComparison) -> None:
        if self._is_writable:
            comparison.issues.write_parquet(buffer := io.BytesIO())
            details = json.dumps([comparison.sensitivities, comparison.unchecked_ids]).encode()
            arrays = {"issues": np.frombuffer(buffer.getvalue(), np.uint8), "details": np.frombuffer(details, np.uint8)}
            save_arrays(self._path, arrays | {"digest": self._digest.hexdigest()})
