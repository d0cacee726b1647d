"""The accuracy of `propose --from boxes` and `--from frames`, against the annotations that were withheld."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import polars as pl

import siftlake
from benchmarks.harness import Row, Workspace
from benchmarks.training import create_split_lake
from siftlake.formats.annotations import geometry
from siftlake.media.mask import decode_mask
from siftlake.pipelines.datasets.annotation_loading import load_mask
from siftlake.training.metrics.segmentation import compute_class_iou

BOX_FIELDS = ("label", "x1", "y1", "x2", "y2")
REPORTED_FRAMES = slice(50, None)  # of camvid's 101 val frames; the constants were chosen on the first 50
LABEL_INTERVALS = (2, 5, 10, 25)
OBJECT_FRAMES, OBJECT_INTERVAL = slice(50, 71), 10
ROAD_USER_VALUES, MIN_OBJECT_AREA = (8, 9, 10), 200
CAMVID_CLASS_COUNT = 11  # void is the value after them


def replace_outlines_with_proposals(lake: Path, where: str) -> pl.DataFrame:
    """Reduce the objects that match `where` to boxes, and propose outlines. Return the `truth` and the `outline`."""
    objects = siftlake.sql(
        lake, f"SELECT b.*, width, height FROM boxes b JOIN samples ON id = sample_id WHERE {where}"
    ).rename({"outline": "truth"})
    boxes = objects.select("sample_id", *BOX_FIELDS).rows_by_key("sample_id", named=True)
    siftlake.annotate(lake, annotator="benchmark", boxes=boxes, review=True)
    siftlake.propose(lake, source="boxes", where=where)
    return objects.join(siftlake.sql(lake, "FROM proposed_boxes"), on=("sample_id", *BOX_FIELDS))


def compute_outline_ious(objects: pl.DataFrame) -> np.ndarray:
    """Return the IoU with the true mask of each proposed outline and of its filled box, (objects, 2)."""
    ious = []
    for row in objects.iter_rows(named=True):
        outlines = [geometry.parse_outline(row[name]) for name in ("truth", "outline")]
        outlines.append([geometry.create_rectangle(*(row[name] for name in BOX_FIELDS[1:]))])
        truth, *masks = (geometry.rasterise_outline(outline, row["width"], row["height"]) for outline in outlines)
        ious.append([(truth & mask).sum() / (truth | mask).sum() for mask in masks])
    return np.array(ious)


def measure_outlines(workspace: Workspace) -> Iterator[Row]:
    lake = create_split_lake(workspace, "pennfudan")
    ious = compute_outline_ious(replace_outlines_with_proposals(lake, "split = 'train'"))
    for name, values in (("mean IoU", ious.mean(axis=0)), ("IoU of at least 0.75", (ious >= 0.75).mean(axis=0))):
        yield Row(f"`pennfudan`, {len(ious)} outlines, {name}", f"{values[0]:.1%}", f"the filled box: {values[1]:.1%}")


def compute_mask_errors(true_masks: list[np.ndarray], masks: list[np.ndarray]) -> np.ndarray:
    """Return the fraction of wrong pixels, and 1 - mIoU. Pixels whose true value is void are ignored."""
    size = CAMVID_CLASS_COUNT + 1
    pairs = (size * truth.astype(int) + mask for truth, mask in zip(true_masks, masks, strict=True))
    counts = sum(np.bincount(pair.ravel(), minlength=size**2) for pair in pairs).reshape(size, size)
    counts[CAMVID_CLASS_COUNT] = 0
    class_ious = compute_class_iou(np.stack([counts.sum(axis=1), counts.sum(axis=0), counts.diagonal()]))
    return np.array([1 - counts.trace() / counts.sum(), 1 - class_ious[counts.any(axis=1)].mean()])


def load_camvid_frames(workspace: Workspace, frames: slice) -> tuple[list[Path], list[np.ndarray]]:
    paths = sorted((workspace.data_directory / "camvid/images/val").iterdir())[frames]
    mask_paths = (workspace.data_directory / f"camvid/masks/val/{path.stem}.png" for path in paths)
    return paths, [decode_mask(path.read_bytes()).values for path in mask_paths]


def propagate_annotations(workspace: Workspace, paths: list[Path], **annotations: dict) -> tuple[Path, float]:
    """Return a lake of `paths` with the proposals from `annotations`, and the CPU seconds that `propose` took."""
    directory = workspace.create_empty_directory()
    lake = directory / "lake"
    (directory / "frames").mkdir()
    for path in paths:
        shutil.copy(path, directory / "frames")
    siftlake.ingest(lake, directory / "frames")
    siftlake.annotate(lake, annotator="benchmark", **annotations)
    started = time.process_time()
    siftlake.propose(lake, source="frames")
    return lake, time.process_time() - started


def propagate_masks(workspace: Workspace, paths: list[Path], masks: dict[int, np.ndarray]) -> tuple[dict, float]:
    """Return the status and the mask that `masks`, by frame index, give to the other `paths`, and the CPU seconds."""
    names = pl.read_csv(workspace.data_directory / "camvid/classes.csv")["name"].to_list()
    named_masks = {paths[index].name: (mask, names) for index, mask in masks.items()}
    lake, seconds = propagate_annotations(workspace, paths, masks=named_masks)
    query = "SELECT path, status, p.uri, legend FROM proposals p JOIN samples ON id = sample_id WHERE p.uri IS NOT NULL"
    proposals = {}
    for name, status, uri, legend in siftlake.sql(lake, query).iter_rows():
        values = np.zeros(256, np.uint8)
        values[[entry["value"] for entry in legend]] = [names.index(entry["label"]) for entry in legend]
        proposals[paths.index(paths[0].with_name(name))] = status, values[load_mask(uri)]
    return proposals, seconds


def find_road_users(mask: np.ndarray) -> list[dict]:
    """Return each connected region of cars, pedestrians or bicyclists as an object, except the small ones."""
    objects = []
    for value in ROAD_USER_VALUES:
        _, regions, statistics, _ = cv2.connectedComponentsWithStats((mask == value).astype(np.uint8))
        for index, (x, y, width, height, area) in enumerate(statistics.tolist()[1:], 1):
            if area >= MIN_OBJECT_AREA:
                fields = dict(zip(BOX_FIELDS, (str(value), x, y, x + width, y + height), strict=True))
                objects.append(fields | {"outline": geometry.encode_rle(regions == index)})
    return objects


def paint_objects(objects: list[dict], shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, np.uint8)
    for entry in objects:
        mask[geometry.rasterise_outline(geometry.parse_outline(entry["outline"]), *shape[::-1])] = int(entry["label"])
    return mask


def measure_object_propagation(workspace: Workspace) -> Iterator[Row]:
    paths, masks = load_camvid_frames(workspace, OBJECT_FRAMES)
    objects = list(map(find_road_users, masks))
    labelled = {path.name: entries for path, entries in list(zip(paths, objects, strict=True))[::OBJECT_INTERVAL]}
    lake, seconds = propagate_annotations(workspace, paths, boxes=labelled)
    query = "SELECT path, label, outline FROM proposed_boxes JOIN samples ON id = sample_id WHERE status = 'pending'"
    proposals = siftlake.sql(lake, query).rows_by_key("path", named=True)
    counts = np.zeros((2, 2))  # for the proposals and the copy: the wrong pixels, and those of any object
    for name, proposed in proposals.items():
        index = paths.index(paths[0].with_name(name))
        versions = objects[index], proposed, objects[index - index % OBJECT_INTERVAL]
        truth, *estimates = (paint_objects(entries, masks[0].shape) for entries in versions)
        counts += [[(mask != truth).sum(), np.count_nonzero(mask | truth)] for mask in estimates]
    error, copy_error = counts[:, 0] / counts[:, 1]
    coverage = f"{len(proposals)} of {len(paths) - len(labelled)} frames, {seconds / len(proposals):.1f} s each"
    description = f"`camvid`, outlines in one of {OBJECT_INTERVAL} frames: 1 - IoU ({coverage})"
    yield Row(
        description, f"{error:.1%}", f"copying the last labelled frame: {copy_error:.1%}", f"{error / copy_error:.2f}"
    )


def measure_mask_propagation(workspace: Workspace) -> Iterator[Row]:
    paths, true_masks = load_camvid_frames(workspace, REPORTED_FRAMES)
    for interval in (*LABEL_INTERVALS, len(paths)):
        labelled = {index: true_masks[index] for index in range(0, len(paths), interval)}
        proposals, seconds = propagate_masks(workspace, paths, labelled)
        indices = [index for index, (status, _) in proposals.items() if status == "pending"]
        expected = [true_masks[index] for index in indices]
        errors = compute_mask_errors(expected, [proposals[index][1] for index in indices])
        copy_errors = compute_mask_errors(expected, [true_masks[index - index % interval] for index in indices])
        coverage = f"{len(indices)} of {len(paths) - len(labelled)} frames, {seconds / len(indices):.2f} s each"
        yield Row(
            f"`camvid`, one mask in {interval} frames: wrong pixels; 1 - mIoU ({coverage})",
            "; ".join(f"{error:.1%}" for error in errors),
            "copying the last labelled frame: " + "; ".join(f"{error:.1%}" for error in copy_errors),
            "; ".join(f"{ratio:.2f}" for ratio in errors / copy_errors),
        )
