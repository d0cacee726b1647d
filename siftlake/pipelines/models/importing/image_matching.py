"""Matching the images of imported predictions to samples, by name or by COCO image id."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl
from msgspec import structs

from siftlake.errors import SiftlakeError, format_names
from siftlake.formats.annotations.schema import AnnotationProblem, ImageAnnotation, ParsedAnnotations, decode_json
from siftlake.formats.codecs.coco import normalise_id
from siftlake.formats.paths.annotation_matcher import AnnotationMatcher, find_split_in_name
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.coco_ids import load_coco_image_ids
from siftlake.pipelines.labels.sample_lookup import find_item_samples
from siftlake.pipelines.models.importing.prediction_set import ImportReport

PADDED_ID_LENGTH = 12  # COCO's file names, which Ultralytics writes as integers


def match_items(
    snapshot: Snapshot, items: Sequence[ImageAnnotation], samples: pl.DataFrame, root: Path | None, report: ImportReport
) -> list[ImageAnnotation]:
    """Return the `items` that refer to exactly one of `samples`, with `sample_id` set, and report the others.

    Raise SiftlakeError if two items refer to one sample.
    """
    matched_items: dict[str, ImageAnnotation] = {}
    selected_ids = set(samples["id"])
    for item, ids in zip(items, find_item_samples(snapshot, items, AnnotationMatcher(samples, root)), strict=True):
        if ids is None or len(ids) != 1 or ids[0] not in selected_ids:
            reason = f"matches {len(ids)} samples" if ids and len(ids) > 1 else "matches no sample"
            name = item.name if item.frame is None else f"{item.name}, frame {item.frame}"
            report.unmatched_images.append(AnnotationProblem(item.file, name, reason))
        elif (first_item := matched_items.setdefault(ids[0], item)) is not item:
            first_name, name = (entry.file if entry.is_sidecar else entry.name for entry in (first_item, item))
            raise SiftlakeError(f"{first_name!r} and {name!r} are two predictions for one sample. Keep one of them.")
        else:
            item.sample_id = ids[0]
    return list(matched_items.values())


def join_coco_images(results: ParsedAnnotations, coco_file: ParsedAnnotations, report: ImportReport) -> None:
    """Replace the items of `results` by those of all the images in `coco_file`, each with its predicted shapes."""
    images = {
        normalise_id(decode_json(item.native).get("id")): structs.replace(item, shapes=[], is_relative=False)
        for item in coco_file.items
    }
    for item in results.items:
        if image := images.get(item.name):
            image.shapes, image.is_relative = [*(image.shapes or ()), *(item.shapes or ())], item.is_relative
        else:
            report.unmatched_images.append(AnnotationProblem(item.file, item.name, "is no image id of --annotations"))
    results.items = list(images.values())


def resolve_coco_image_ids(
    snapshot: Snapshot, results: ParsedAnnotations, samples: pl.DataFrame, label_set: str, report: ImportReport
) -> None:
    """Make each item of `results` refer to a sample: by its `file_name`, a stored COCO id, or its id as a name."""
    items = results.items
    if all(item.aliases for item in items):
        for item in items:
            item.name, item.aliases = item.aliases[0], ()
        return
    stored_ids = load_coco_image_ids(snapshot, label_set).join(samples.select("id"), on="id", how="semi")
    stored_ids = stored_ids.filter(pl.col("image_id").is_in([item.name for item in items]))
    if stored_ids.is_empty():
        for item in (item for item in items if item.name.isdecimal()):
            item.aliases = (item.name.zfill(PADDED_ID_LENGTH),)
        if any(item.name.isdecimal() for item in items):
            report.notes.append("Image ids were read as file names. If a COCO file defines them, pass --annotations.")
        return
    sample_ids = _choose_coco_file(stored_ids, items[0].file)
    for item in items:
        item.sample_id, item.aliases = sample_ids.get(item.name), ()
        if item.sample_id is None:
            report.unmatched_images.append(AnnotationProblem(item.file, item.name, "is no sample's COCO image id"))
    results.items = [item for item in items if item.sample_id]


def _choose_coco_file(stored_ids: pl.DataFrame, results_name: str) -> dict[str, str]:
    """Return the sample of each image id. Files that each number their images from 0 or 1 need to be told apart."""
    if stored_ids.unique(["image_id", "id"])["image_id"].is_duplicated().any():
        files = stored_ids["file"].unique().sort().to_list()
        split = find_split_in_name(results_name)
        chosen_files = [file for file in files if split and find_split_in_name(file.replace("/", "_")) == split]
        stored_ids = stored_ids.filter(pl.col("file").is_in(pl.Series(chosen_files, dtype=pl.String).implode()))
        if stored_ids.is_empty() or stored_ids.unique(["image_id", "id"])["image_id"].is_duplicated().any():
            raise SiftlakeError(
                f"The image ids in {results_name} are those of different samples in {format_names(files)}. Pass "
                "--annotations with the file that the model was run on, or --where \"split = 'test'\" for one split."
            )
    return dict(stored_ids.select("image_id", "id").iter_rows())
