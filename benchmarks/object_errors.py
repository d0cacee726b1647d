"""Finds planted errors in boxes and masks, beside cleanlab on the same out-of-fold predictions."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import polars as pl
from scipy.ndimage import distance_transform_edt
from sklearn.metrics import f1_score

import siftlake
from benchmarks.harness import Row, Workspace, time_siftlake
from siftlake.arrays import FOLD_COUNT
from siftlake.commands.curation import ObjectCheckOptions
from siftlake.curation.objects.box_geometry import compute_overlaps
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot, resolve_dataset
from siftlake.lake.store import Lake
from siftlake.pipelines.curation.box_ground_truth import BoxGroundTruth
from siftlake.pipelines.curation.box_issues import find_geometry_issues, load_boxes
from siftlake.pipelines.curation.mask_ground_truth import MaskGroundTruth
from siftlake.pipelines.curation.object_disagreement import IS_NOT_TEST
from siftlake.pipelines.curation.object_images import HeadInputLoader, select_fitted_rows
from siftlake.pipelines.curation.object_quality import load_annotated_samples
from siftlake.pipelines.datasets.annotation_loading import load_annotations
from siftlake.pipelines.datasets.dataset_scope import load_samples

TASKS = {"bccd": "detect", "camvid": "segment"}
ERROR_KINDS = {"detect": ("swap", "drop", "shift", "add"), "segment": ("swap", "erode")}
SEEDS = (0, 1, 2)
FLAWED_FRACTION = 0.1
MIN_REGION_FRACTION = 0.01  # of the image, for a region that gets an error
CORNERS = ("x1", "y1", "x2", "y2")


def _open_snapshot(lake: Path) -> Snapshot:
    runs = read_runs(opened := Lake.open(lake))
    return Snapshot(opened, runs, resolve_dataset(runs, None))


def _corrupt_boxes(annotation: Any, kind: str, classes: list[str], rng: np.random.Generator) -> list[dict[str, Any]]:
    """Swap the class of a random box, drop it, shift it by half its size on each axis, or add a copy on no object."""
    boxes = [{name: getattr(shape, name) for name in ("label", *CORNERS)} for shape in annotation.shapes]
    corners = np.array([[box[name] for name in CORNERS] for box in boxes])
    index = rng.integers(len(boxes))
    size, image_size = corners[index, 2:] - corners[index, :2], np.array([annotation.width, annotation.height])
    if kind == "swap":
        boxes[index]["label"] = str(rng.choice([name for name in classes if name != boxes[index]["label"]]))
    elif kind == "drop":
        del boxes[index]
    elif kind == "shift":
        moved = (corners[index] + np.tile(rng.choice([-0.5, 0.5], 2) * size, 2)).clip(0, np.tile(image_size, 2))
        boxes[index] |= zip(CORNERS, moved.tolist(), strict=True)
    else:
        starts = rng.random((50, 2)) * (image_size - size)
        candidates = np.hstack([starts, starts + size])
        best = np.maximum(compute_overlaps(candidates, corners)[0].max(axis=1), 0.1).argmin()
        boxes.append(boxes[index] | dict(zip(CORNERS, candidates[best].tolist(), strict=True)))
    return boxes


def _corrupt_mask(annotation: Any, kind: str, classes: list[str], rng: np.random.Generator) -> tuple[Any, list[str]]:
    """Swap the class of a random region, or erode it to half its area in favour of the nearest regions."""
    values = annotation.mask.load()
    mask = np.zeros(values.shape, np.int64)
    for value, label in annotation.mask.legend.items():
        mask[values == value] = classes.index(label)
    object_classes = [index for index, name in enumerate(classes) if name.lower() not in ("void", "unlabelled")]
    regions = []
    for class_index in object_classes:
        components = cv2.connectedComponents((mask == class_index).astype(np.uint8))[1]
        large = np.flatnonzero(np.bincount(components.ravel()) >= MIN_REGION_FRACTION * mask.size)
        regions += [components == component for component in large if component]
    region = regions[rng.integers(len(regions))]
    if kind == "swap":
        mask[region] = rng.choice([index for index in object_classes if index != mask[region][0]])
    else:
        depths, nearest = distance_transform_edt(region, return_indices=True)
        mask = np.where(depths <= np.median(depths[region]), mask[tuple(nearest)], mask)
    return mask, classes


def plant_errors(lake: Path, task: str, seed: int) -> dict[str, str]:
    """Give FLAWED_FRACTION of the annotated images one error each, and return its kind by sample id."""
    rng, kinds = np.random.default_rng(seed), ERROR_KINDS[task]
    query = (
        f"SELECT id FROM samples SEMI JOIN {'boxes' if task == 'detect' else 'masks'} ON id = sample_id ORDER BY path"
    )
    ids = siftlake.sql(lake, query)["id"]
    ids = ids[rng.permutation(len(ids))[: round(FLAWED_FRACTION * len(ids))]]
    classes = siftlake.sql(lake, f"SELECT label FROM classes WHERE task = '{task}' ORDER BY 1")["label"].to_list()
    planted = {sample_id: kinds[index % len(kinds)] for index, sample_id in enumerate(ids)}
    corrupt, argument = (_corrupt_boxes, "boxes") if task == "detect" else (_corrupt_mask, "masks")
    flawed = {
        annotation.sample_id: corrupt(annotation, planted[annotation.sample_id], classes, rng)
        for annotation in load_annotations(_open_snapshot(lake), ids, "default")[0]
    }
    siftlake.annotate(lake, annotator="planted", **{argument: flawed})
    return planted


def find_cleanlab_flags(lake: Path, task: str, seed: int) -> set[str]:
    """Return the ids of the images that cleanlab flags, given the predictions of the head that `audit` trains."""
    snapshot = _open_snapshot(lake)
    samples = load_annotated_samples(snapshot, load_samples(snapshot, "default"), ObjectCheckOptions(seed=seed))[task]
    if task == "detect":
        boxes = load_boxes(snapshot, samples, "default")
        ground_truth: Any = BoxGroundTruth(
            samples, boxes.join(find_geometry_issues(snapshot, boxes), on="object_id", how="anti")
        )
    else:
        ground_truth = MaskGroundTruth(snapshot, samples, "default")
    loader = HeadInputLoader(snapshot, samples, ground_truth.image_side, ground_truth.get_target)
    images = [image for _, image in loader.iterate_images(range(len(samples)))]
    predict = ground_truth.fit_head(
        [images[row] for row in select_fitted_rows(samples, IS_NOT_TEST, seed)], FOLD_COUNT, seed
    )
    find_flags = _flag_boxes if task == "detect" else _flag_masks
    return set(samples["id"].filter(find_flags(images, predict, len(ground_truth.classes))))


def _flag_boxes(images: list[Any], predict: Any, class_count: int) -> Any:
    from cleanlab.object_detection.filter import find_label_issues

    labels = [{"bboxes": 640 * image.target[:, :4], "labels": image.target[:, 4].astype(int)} for image in images]
    predictions = []
    for boxes, classes, confidences in (predict(image)[0] for image in images):
        predictions.append(by_class := np.empty(class_count, object))
        for class_index in range(class_count):
            by_class[class_index] = np.column_stack([640 * boxes, confidences])[classes == class_index]
    return find_label_issues(labels, predictions)


def _flag_masks(images: list[Any], predict: Any, class_count: int) -> Any:
    """cleanlab flags pixels of nearly every image, so it is told how many images to flag by its quality score."""
    from cleanlab.segmentation.rank import get_label_quality_scores

    def score_image(image: Any) -> float:
        probabilities = predict(image).transpose(2, 0, 1)[None]
        return get_label_quality_scores(image.target[None].astype(int), probabilities, verbose=False)[0][0]

    scores = np.array([score_image(image) for image in images])
    return scores <= np.quantile(scores, FLAWED_FRACTION)


def _get_embedded_lake(workspace: Workspace, name: str) -> Path:
    lake = workspace.scratch_directory / f"{name}-objects"
    if not lake.exists():
        siftlake.ingest(lake, workspace.data_directory / name)
        siftlake.embed(lake)
    return lake


def measure_seed(lake: Path, task: str, seed: int, suspect_ids: set[str]) -> dict[str, float]:
    """Plant errors in `lake`, and return the image-level figures.

    The figures whose names end in `_rest` omit the images of `suspect_ids` that got no planted error.
    """
    planted = plant_errors(lake, task, seed)
    siftlake.audit(lake, seed=seed)
    scores = dict(siftlake.sql(lake, "SELECT sample_id, max(score) FROM object_issues GROUP BY 1").iter_rows())
    ids = siftlake.sql(lake, "SELECT id FROM samples")["id"]
    figures = {
        name + suffix: f1_score(scored_ids.is_in(list(planted)), scored_ids.is_in(list(flags)))
        for name, flags in (("f1", scores), ("cleanlab", find_cleanlab_flags(lake, task, seed)))
        for suffix, scored_ids in (("", ids), ("_rest", ids.filter(~ids.is_in(suspect_ids - planted.keys()))))
    }
    figures |= {"score": np.mean(list(scores.values())), "precision": np.mean([name in planted for name in scores])}
    for kind in ERROR_KINDS[task]:
        figures[kind] = np.mean([name in scores for name in planted if planted[name] == kind])
    return figures


def measure_planted_errors(workspace: Workspace) -> Iterator[Row]:
    """A flag on an image without a planted error counts as false, even if its original annotation is wrong."""
    for name, task in TASKS.items():
        template = _get_embedded_lake(workspace, name)
        lakes = [shutil.copytree(template, workspace.create_empty_directory() / "lake") for _ in SEEDS]
        siftlake.audit(template)
        suspect_ids = set(siftlake.sql(template, "SELECT sample_id FROM object_issues").to_series())
        figures = [measure_seed(lake, task, seed, suspect_ids) for lake, seed in zip(lakes, SEEDS, strict=True)]
        mean = pl.DataFrame(figures).mean().row(0, named=True)
        shortfall = f"{(1 - mean['f1']) / (1 - mean['cleanlab']):.2f} of its shortfall"
        yield Row(f"`{name}`, image-level F1", f"{mean['f1']:.2f}", f"cleanlab: {mean['cleanlab']:.2f}", shortfall)
        description = f"the same, without the {len(suspect_ids)} images that are flagged before any error is planted"
        yield Row(description, f"{mean['f1_rest']:.2f}", f"cleanlab: {mean['cleanlab_rest']:.2f}")
        yield Row("the same, recall", ", ".join(f"{kind} {mean[kind]:.2f}" for kind in ERROR_KINDS[task]))
        yield Row("the same, mean score and precision of the flags", f"{mean['score']:.2f}", f"{mean['precision']:.2f}")
        effects = [siftlake.clean(lake, seed=seed).objects.effect[-1] for lake, seed in zip(lakes, SEEDS, strict=True)]
        before, after = np.mean([(effect.before, effect.after) for effect in effects], axis=0)
        description = f"the same, {effects[0].split} {effects[0].metric} of a light head after `clean`"
        yield Row(description, f"{after:.1%}", f"without: {before:.1%}")


def measure_audit_time(workspace: Workspace) -> Iterator[Row]:
    for name in TASKS:
        plain, annotated = (workspace.create_empty_directory() / "lake" for _ in range(2))
        siftlake.ingest(plain, workspace.data_directory / name / ("JPEGImages" if name == "bccd" else "images"))
        siftlake.ingest(annotated, workspace.data_directory / name)
        baseline = time_siftlake(plain, "embed").seconds
        seconds = time_siftlake(annotated, "embed").seconds + time_siftlake(annotated, "audit").seconds
        description = f"`{name}`, `embed` and `audit`"
        yield Row(description, f"{seconds:.1f} s", f"plain `embed`: {baseline:.1f} s", f"{seconds / baseline:.1f}x")
        yield Row("the same, a second `audit`", f"{time_siftlake(annotated, 'audit').seconds:.1f} s")
