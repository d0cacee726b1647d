"""A label set's masks as arrays for the mask check, and the check's findings as issues."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import polars as pl
from pycocotools import mask as coco_mask

from siftlake.arrays import Floats, Ints, Mask
from siftlake.curation.objects.mask_check import MaskCheck
from siftlake.curation.objects.mask_head import MaskHead, convert_to_probabilities
from siftlake.curation.objects.schema import AnnotatedImage, Finding
from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.mask_conversion import is_background
from siftlake.formats.annotations.schema import VOID_NAMES, decode_json
from siftlake.lake.schema import BOX_COLUMNS, SUGGESTED_BOX_COLUMNS
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.annotation_loading import load_classes
from siftlake.pipelines.models.targets import Targets
from siftlake.tasks import SEGMENT
from siftlake.training.runtime import Array, Prediction

MASK_SIDE = 128
MIN_REGION_COVERAGE = 0.4  # of a full-size region by a flagged one, if they are to be the same


class MaskGroundTruth:
    """The masks of `samples`. Void is a class here, so that unlabelled parts of an object can be found."""

    task = SEGMENT
    kinds = ("wrong_mask",)
    image_side = MASK_SIDE

    def __init__(self, snapshot: Snapshot, samples: pl.DataFrame, label_set: str) -> None:
        self.samples = samples
        self.classes: list[str] = samples["classes"].explode(empty_as_null=False).unique().sort().to_list()
        self._targets = Targets.load(snapshot, samples, SEGMENT, label_set, self.classes, background=False)
        known_classes = load_classes(snapshot, label_set)
        background_names = {entry.label for entry in known_classes if entry.task == SEGMENT and is_background(entry)}
        self._is_filler = np.array([name in background_names or name.lower() in VOID_NAMES for name in self.classes])

    def get_target(self, row: int) -> Array:
        return np.asarray(self._targets.get_target(row, (MASK_SIDE, MASK_SIDE)))

    def convert_prediction(self, row: int, prediction: Prediction, class_indices: Ints) -> Array:
        """`class_indices` maps the model's classes to these, or to -1."""
        size = MASK_SIDE, MASK_SIDE
        labels = cv2.resize(prediction.labels.astype(np.float32), size, interpolation=cv2.INTER_NEAREST_EXACT)
        return np.asarray(np.append(class_indices, -1)[labels.astype(np.int64).clip(-1, len(class_indices))], np.int16)

    def fit_head(
        self, images: Sequence[AnnotatedImage], model_count: int, seed: int
    ) -> Callable[[AnnotatedImage], Floats]:
        return MaskHead.fit(images, len(self.classes), model_count, seed).predict

    def read_prediction(self, image: AnnotatedImage) -> Floats:
        return convert_to_probabilities(image.prediction, len(self.classes))

    def fit_check(
        self, images: Sequence[AnnotatedImage], predict: Callable[[AnnotatedImage], Any], seed: int
    ) -> tuple[MaskCheck, list[Any]]:
        return MaskCheck.fit(images, predict, self._is_filler, seed)

    def describe_finding(self, row: int, finding: Finding) -> dict[str, Any] | None:
        """Return the columns of an issue that depend on the task, or None if it has no pixel at full size."""
        assert finding.region is not None
        mask = self._targets.get_target(row)
        pixels = cv2.resize(finding.region.astype(np.uint8) * 255, mask.shape[::-1]) > 127
        if finding.is_whole_region:
            pixels = _expand_to_regions(pixels, mask == finding.label)
        pixels &= mask != finding.suggested_label
        if not pixels.any():
            return None
        region = geometry.encode_rle(pixels)
        bounds = geometry.compute_bounds(geometry.parse_outline(region))
        return dict(zip((*BOX_COLUMNS, *SUGGESTED_BOX_COLUMNS), bounds * 2, strict=True)) | {"region": region}


def _expand_to_regions(pixels: Mask, is_class: Mask) -> Mask:
    """Return the connected regions of `is_class` that `pixels` mostly cover, or else the pixels of both."""
    component_map = cv2.connectedComponents(is_class.astype(np.uint8), connectivity=8)[1].astype(np.int64)
    coverages = np.bincount(component_map.ravel(), pixels.ravel()) / np.bincount(component_map.ravel()).clip(1)
    return np.asarray(is_class & (pixels | (coverages >= MIN_REGION_COVERAGE)[component_map]))


def attach_region_ids(snapshot: Snapshot, issues: pl.DataFrame, label_set: str) -> pl.DataFrame:
    """Give each `wrong_mask` issue the `object_id` of the region of its class that has most of its pixels."""
    query = """
        SELECT issue_row, o.object_id, region, outline FROM mask_issues JOIN _region_objects o USING (sample_id, label)
        WHERE o.label_set = ? ORDER BY issue_row, o.object_id"""
    numbered = issues.with_row_index("issue_row")
    mask_issues = numbered.filter(kind="wrong_mask").select("issue_row", "sample_id", "label", "region")
    if mask_issues.is_empty():
        return issues
    pairs = snapshot.query_frame(query, label_set, mask_issues=mask_issues)
    areas = [
        int(coco_mask.area(coco_mask.merge(list(map(decode_json, outlines)), intersect=True)))
        for outlines in pairs.select("region", "outline").iter_rows()
    ]
    pairs = pairs.with_columns(area=pl.Series(areas, dtype=pl.Int64)).filter(pl.col("area") > 0)
    best = pairs.sort("area", maintain_order=True).unique("issue_row", keep="last").select("issue_row", "object_id")
    return numbered.update(best, on="issue_row").drop("issue_row")
