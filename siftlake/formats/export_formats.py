"""The table of export formats, with the annotation features that each preserves."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.rotation import find_rotated_box
from siftlake.formats.annotations.schema import ExportSelection, ImageAnnotation, Shape, decode_json
from siftlake.formats.codecs import classification, coco, voc
from siftlake.formats.codecs.cvat import writer as cvat_writer
from siftlake.formats.codecs.label_studio import writer as label_studio_writer
from siftlake.formats.codecs.masks import writer as mask_writer
from siftlake.formats.codecs.yolo import writer as yolo_writer
from siftlake.formats.paths.annotation_matcher import extract_directory_tokens
from siftlake.formats.paths.escaping import escape_case, escape_path_part
from siftlake.formats.paths.listing import SPLITS, is_image_name
from siftlake.tasks import CLASSIFY, DETECT, SEGMENT, TAG

# An annotation feature -> the text that follows its count in the summary, if the format does not preserve it.
LOSS_DESCRIPTIONS = {
    "polygons": "polygon outlines were reduced to their boxes",
    "rotation": "rotated boxes were reduced to their axis-aligned bounds",
    "rle": "RLE outlines were reduced to their boxes",
    "independent_box": "boxes that differ from their outline's bounds were replaced by those",
    "iscrowd": "crowd regions lost their iscrowd flag",
    "attributes": "objects lost their attributes",
    "coco_fields": "objects lost COCO fields such as keypoints",
    "meta": "samples lost their meta",
}
BOUNDS_TOLERANCE_PIXELS = 0.01


@dataclass(frozen=True)
class ExportFormat:
    tasks: tuple[str, ...]  # the tasks whose labels it can store
    get_image_path: Callable[[ImageAnnotation], str]  # relative to the output directory
    write: Callable[[ExportSelection, Path], None]  # writes everything except the images
    preserved_features: tuple[str, ...] = ()  # keys of LOSS_DESCRIPTIONS
    supports_unlabelled: bool = False  # an image without annotations is not mistaken for background
    is_labelling_tool: bool = False  # it gets suggestions, and images that a browser can display
    requires_validation_split: bool = False
    image_suffixes: Mapping[str, str] | None = None  # suffix -> the one to write; other images become PNG


def _get_labelling_tool_path(item: ImageAnnotation) -> str:
    """Labelling tools flatten directories and rename uploads; an id at the end of the file name survives both."""
    return f"images/{item.sample_id}{PurePosixPath(item.name).suffix}"


def _write_nothing(selection: ExportSelection, output_directory: Path) -> None:
    pass


_OUTLINE_FEATURES = ("polygons", "rle", "rotation")
_JPEG_SUFFIXES = dict.fromkeys((".jpe", ".jfif", ".mpo"), ".jpg")
# Ultralytics and torchvision's ImageFolder ignore a file with any other suffix.
_TRAINER_SUFFIXES = _JPEG_SUFFIXES | {
    suffix: suffix for suffix in (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
}
_ALL_TASKS = (CLASSIFY, TAG, DETECT, SEGMENT)
_define_labelling_tool = partial(
    ExportFormat, _ALL_TASKS, _get_labelling_tool_path, supports_unlabelled=True, is_labelling_tool=True
)


def _define_yolo_format(task: str, preserved_features: tuple[str, ...]) -> ExportFormat:
    write = partial(yolo_writer.write_annotations, task=task)
    return ExportFormat(
        (DETECT,),
        yolo_writer.get_image_path,
        write,
        preserved_features,
        requires_validation_split=True,
        image_suffixes=_TRAINER_SUFFIXES,
    )


FORMATS = {
    "folders": ExportFormat(
        (CLASSIFY,),
        classification.get_class_directory_path,
        _write_nothing,
        supports_unlabelled=True,
        image_suffixes=_TRAINER_SUFFIXES,
    ),
    "csv": ExportFormat(
        (CLASSIFY, TAG), classification.get_image_path, classification.write_table, ("meta",), supports_unlabelled=True
    ),
    "coco": ExportFormat(
        (DETECT,),
        coco.get_image_path,
        coco.write_annotations,
        (*_OUTLINE_FEATURES, "independent_box", "iscrowd", "attributes", "coco_fields"),
    ),
    "yolo": _define_yolo_format("detect", ("independent_box",)),
    "yolo-seg": _define_yolo_format("segment", _OUTLINE_FEATURES),
    "yolo-obb": _define_yolo_format("obb", ("rotation",)),
    "voc": ExportFormat(
        (DETECT,), voc.get_image_path, voc.write_annotations, ("independent_box", "attributes", "rotation")
    ),
    "masks": ExportFormat((SEGMENT,), mask_writer.get_image_path, mask_writer.write_masks),
    "cvat": _define_labelling_tool(cvat_writer.write_task, (*_OUTLINE_FEATURES, "attributes")),
    "label-studio": _define_labelling_tool(label_studio_writer.write_project, _OUTLINE_FEATURES),
    # `pipelines.exports.parquet` writes its tables directly from the lake.
    "parquet": ExportFormat(
        _ALL_TASKS, classification.get_image_path, _write_nothing, tuple(LOSS_DESCRIPTIONS), supports_unlabelled=True
    ),
}


def count_export_losses(items: list[ImageAnnotation], export_format: ExportFormat) -> Counter[str]:
    """Count the features of `items` that `export_format` does not preserve, by their description."""
    counts = Counter(feature for item in items for shape in item.shapes or () for feature in _list_features(shape))
    counts["meta"] = sum(bool(decode_json(item.meta).keys() - {"split"}) for item in items)
    lost_features = [feature for feature in counts if feature not in export_format.preserved_features]
    return Counter({LOSS_DESCRIPTIONS[feature]: counts[feature] for feature in lost_features})


def _list_features(shape: Shape) -> Iterator[str]:
    if shape.outline:
        outline = geometry.parse_outline(shape.outline)
        is_rotated_box = find_rotated_box(outline) is not None
        yield "rotation" if is_rotated_box else "rle" if isinstance(outline, geometry.Rle) else "polygons"
        edge_pairs = zip((shape.x1, shape.y1, shape.x2, shape.y2), geometry.compute_bounds(outline), strict=True)
        if not is_rotated_box and any(
            abs(box_edge - max(bound, 0)) > BOUNDS_TOLERANCE_PIXELS for box_edge, bound in edge_pairs
        ):
            yield "independent_box"
    if shape.iscrowd:
        yield "iscrowd"
    if shape.attributes:
        yield "attributes"
    if shape.native and decode_json(shape.native).keys() - {"id", "area"}:
        yield "coco_fields"


def assign_export_paths(
    items: list[ImageAnnotation], export_format: ExportFormat, *, case_sensitive: bool = True
) -> None:
    """Replace each item's `name`, which is its sample's path, with its image's path in the export.

    Directories that only name a split or a kind of file are dropped. Paths that would collide, ignoring case and
    extension, get the sample's id appended. If the file system is not `case_sensitive`, class directories such as
    `A/` and `a/` have their capitals escaped.
    """
    for item in items:
        *directories, file_name = item.name.split("/")
        directories = [name for name in directories if extract_directory_tokens(name) - SPLITS.keys()]
        if not is_image_name(file_name):
            file_name += ".png"
        item.name = "/".join(map(escape_path_part, [*directories, file_name]))
        item.name = export_format.get_image_path(item)
    if export_format.get_image_path is classification.get_class_directory_path and not case_sensitive:
        _escape_colliding_directories(items)
    stems = [PurePosixPath(item.name).with_suffix("") for item in items]
    stem_counts = Counter(str(stem).casefold() for stem in stems)
    for item, stem in zip(items, stems, strict=True):
        if stem_counts[str(stem).casefold()] > 1:
            item.name = f"{stem}-{item.sample_id}{PurePosixPath(item.name).suffix}"


def _escape_colliding_directories(items: list[ImageAnnotation]) -> None:
    paths = [PurePosixPath(item.name) for item in items]
    spelling_counts = Counter(name.casefold() for name in {path.parent.name for path in paths})
    for item, path in zip(items, paths, strict=True):
        if spelling_counts[path.parent.name.casefold()] > 1:
            item.name = str(path.parent.with_name(escape_case(path.parent.name)) / path.name)
