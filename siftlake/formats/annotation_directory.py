"""Detects and reads all the annotations in a directory, in any mix of formats."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import polars as pl

from siftlake.errors import SiftlakeError, format_names
from siftlake.formats.annotation_file import FILE_FORMATS, detect_format
from siftlake.formats.annotations.schema import ClassInfo, ImageAnnotation, ParsedAnnotations
from siftlake.formats.codecs.annotated_directory import CLASS_LIST_PATTERN, AnnotatedDirectory, find_nearest_file
from siftlake.formats.codecs.hand_washing import read_movement_files
from siftlake.formats.codecs.masks import cityscapes
from siftlake.formats.codecs.masks.class_table import read_class_table
from siftlake.formats.codecs.masks.discovery import find_masks
from siftlake.formats.codecs.masks.instance_objects import read_instance_objects
from siftlake.formats.codecs.masks.instances import has_instance_name
from siftlake.formats.codecs.masks.reader import MaskReader
from siftlake.formats.codecs.yolo.discovery import read_yolo_files
from siftlake.formats.paths.annotation_matcher import find_split_in_name
from siftlake.formats.paths.escaping import normalise_class_name
from siftlake.formats.paths.listing import SPLITS, FileListing
from siftlake.tasks import DETECT

# COCO's files for other tasks, which describe the same images as its instance files.
OTHER_COCO_TASK_PATTERN = re.compile(r"(^|/)(captions|person_keypoints|stuff)_[^/]*$")
PANOPTIC_PATH_PATTERN = re.compile(r"(?i)(^|/|_)panoptic(_(train|val|test)\d*)?(/[^/]*|\.png)$")
MASK_CLASS_TABLE_PATTERN = re.compile(
    r"(?i)(^|/)(_?class(es|_dict|_names)|label_?map|label_colou?rs|labels_class_dict)\.(csv|tsv|xlsx|txt)$"
)
SPLIT_LIST_PATTERN = re.compile(
    r"(?i)(?P<prefix>.*?)ImageSets/(?:\w+/)?(?P<split>train|val|test|excluded|trainval)\.txt"
)


type ClassTableChooser = Callable[[Sequence[ClassInfo]], Sequence[ClassInfo]]


def find_annotations(
    root: Path, listing: FileListing, images: pl.DataFrame | None = None, choose_mask_classes: ClassTableChooser = list
) -> list[ParsedAnnotations]:
    """Return the annotations among the files of `listing`, which are under `root`, with one entry per format.

    `images` has the `id`, `path` and `origin` of the annotated samples, if they are not the images in `listing`.
    `choose_mask_classes` maps the class table that is found for a set of masks, which may be empty, to the one to use.
    """
    directory = AnnotatedDirectory(root, listing)
    read_movement_files(directory)
    _read_standalone_files(directory)
    read_yolo_files(directory)
    _read_masks(directory, images, choose_mask_classes)
    _read_split_lists(directory)
    return [
        parsed
        for parsed in directory.parsed_by_format.values()
        if parsed.items or parsed.tracks or parsed.unreadable_files or parsed.problems or +parsed.unsupported_counts
    ]


def read_annotation_directory(
    root: Path, listing: FileListing, images: pl.DataFrame | None, choose_mask_classes: ClassTableChooser = list
) -> list[ParsedAnnotations]:
    """Return the result of `find_annotations`, or raise SiftlakeError if no annotation can be read."""
    results = find_annotations(root, listing, images, choose_mask_classes)
    if not any(parsed.items or parsed.tracks for parsed in results):
        reasons = [f"{uri} {reason}" for parsed in results for uri, reason in parsed.unreadable_files.items()]
        cause = (
            format_names(reasons, 3)
            if reasons
            else "it has no COCO, YOLO, Pascal VOC, CVAT, Label Studio or LabelMe files, and no masks of these images"
        )
        raise SiftlakeError(f"No annotations could be read from {root}: {cause}.")
    return results


def _read_standalone_files(directory: AnnotatedDirectory) -> None:
    """Read the files in any of FILE_FORMATS."""
    names_by_format = defaultdict(list)
    for name in directory.listing.documents:
        names_by_format[detect_format(directory.root / name)].append(name)
    if instance_files := [name for name in names_by_format["COCO"] if not OTHER_COCO_TASK_PATTERN.search(name)]:
        names_by_format["COCO"] = instance_files
    for format_name, file_format in FILE_FORMATS.items():
        for name in names_by_format[format_name]:
            with directory.open_document(name, format_name) as document:
                first_new_index = len(document.parsed.items)
                file_format.read(document)
                if format_name == "COCO":
                    split = find_split_in_name(name)
                    for item in document.parsed.items[first_new_index:]:
                        item.split = split
    if coco := directory.parsed_by_format.get("COCO"):
        _drop_panoptic_objects(coco)
    if voc_files := names_by_format["Pascal VOC"]:
        _read_voc_class_list(directory, voc_files[0])


def _drop_panoptic_objects(parsed: ParsedAnnotations) -> None:
    """If an instance file annotates a panoptic file's image too, the panoptic file supplies only the mask."""
    panoptic_files = {item.file for item in parsed.items if item.mask}
    if panoptic_files:
        names = {item.name for item in parsed.items if item.file not in panoptic_files and item.shapes is not None}
        parsed.items = [
            item for item in parsed.items if item.mask or item.file not in panoptic_files or item.name not in names
        ]


def _read_voc_class_list(directory: AnnotatedDirectory, voc_file: str) -> None:
    if class_list := find_nearest_file(voc_file, directory.find_documents(CLASS_LIST_PATTERN)):
        with directory.open_document(class_list, "Pascal VOC") as document:
            document.parsed.classes += [ClassInfo(DETECT, normalise_class_name(line)) for line in document.read_lines()]


def _read_masks(directory: AnnotatedDirectory, images: pl.DataFrame | None, choose_classes: ClassTableChooser) -> None:
    consumed_uris = [uri for parsed in directory.parsed_by_format.values() for uri in parsed.consumed_uris]
    image_stems = find_masks(directory.listing.files.filter(~pl.col("origin").is_in(consumed_uris)), images)
    if not image_stems:
        return
    class_tables = _find_mask_class_tables(directory)
    parsed = directory.get_parsed("masks")
    origins = dict(directory.listing.files.select("path", "origin").iter_rows())
    parsed.consumed_uris.update(origins[path] for path in image_stems)
    mask_sets = defaultdict[tuple[str | None, bool], dict[str, str]](dict)
    paths, box_items = _select_mask_files(directory, image_stems), _list_box_items(directory)
    has_classes = box_items or not all(map(has_instance_name, paths))
    instance_masks = dict[str, str]()  # those whose classes are in the boxes or the other masks
    for path in paths:
        has_instances = has_instance_name(path)
        masks = (
            instance_masks
            if has_instances and has_classes
            else mask_sets[find_nearest_file(path, class_tables), has_instances]
        )
        masks[os.path.relpath(origins[path], directory.root)] = image_stems[path]
    reader = MaskReader(directory.root, parsed)
    for (class_table, has_instances), masks in mask_sets.items():
        first_file = next(iter(masks))
        with directory.open_document(class_table or first_file, "masks") as document:
            classes = read_class_table(document) if class_table else cityscapes.get_class_table(first_file)
            reader.read_mask_set(masks, choose_classes(classes), has_instances=has_instances)
    if instance_masks:
        if images is None:
            images = directory.listing.files.filter(~pl.col("path").is_in(list(image_stems))).with_columns(id="origin")
        read_instance_objects(directory.root, instance_masks, box_items, images, parsed)


def _select_mask_files(directory: AnnotatedDirectory, image_stems: dict[str, str]) -> list[str]:
    """Return the mask paths to read, and count the others."""
    counts = directory.get_parsed("masks").unsupported_counts
    redundant_paths = cityscapes.find_redundant_files(image_stems)
    counts["further encodings of Cityscapes masks"] += len(redundant_paths)
    paths = [path for path in image_stems if path not in redundant_paths]
    panoptic_paths = {path for path in paths if PANOPTIC_PATH_PATTERN.search(path)}
    counts["COCO panoptic PNG files without a readable JSON file"] += len(panoptic_paths)
    return [path for path in paths if path not in panoptic_paths]


def _list_box_items(directory: AnnotatedDirectory) -> list[ImageAnnotation]:
    return [item for parsed in directory.parsed_by_format.values() for item in parsed.items if item.shapes]


def _find_mask_class_tables(directory: AnnotatedDirectory) -> list[str]:
    """Return the class tables in order of preference. If there are boxes, a plain class list belongs to them."""
    has_boxes = bool(_list_box_items(directory))
    names = directory.find_documents(MASK_CLASS_TABLE_PATTERN)
    names = [name for name in names if not (has_boxes and CLASS_LIST_PATTERN.search(name))]
    names.sort(key=lambda name: name.endswith(".txt"))
    return names or [name for name in ("../classes.csv", "../labelmap.txt") if (directory.root / name).is_file()]


def _read_split_lists(directory: AnnotatedDirectory) -> None:
    """Read Pascal VOC's ImageSets. `trainval` counts as train for the images that no other list names."""
    matches = [match for name in directory.listing.documents if (match := SPLIT_LIST_PATTERN.fullmatch(name))]
    for match in sorted(matches, key=lambda match: (match["split"].lower() == "trainval", "Main" not in match[0])):
        split = SPLITS.get(match["split"].lower(), "train")
        with directory.open_document(match[0], "ImageSets") as document:
            document.parsed.items += [
                ImageAnnotation(match["prefix"] + line, document.name, is_sidecar=True, split=split)
                for line in document.read_lines()
            ]
