"""The types that every annotation format is read into and written from."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from siftlake.media.mask import MaskValues

NO_OBJECTS = "(no objects)"  # the tag that confirms, in a labelling tool, that an image has no objects
NO_TAGS = "(no tags)"  # confirms, in a table or a labelling tool, that an image has no tags
UNKNOWN_CLASS = "?"  # the label of an invalid object that has no class
BACKGROUND = "background"
VOID = "void"
FOREGROUND = "foreground"  # the class of a binary mask or an instance mask that has no class table
VOID_NAMES = {VOID, "ignore", "ignored", "unlabelled", "unlabeled"}


class Shape(Struct, gc=False):
    """One object. If it has an outline and no box, the box is computed from the outline.

    The fields, in this order, are the stored struct of the `objects` column.
    """

    label: str
    x1: float = math.nan
    y1: float = math.nan
    x2: float = math.nan
    y2: float = math.nan
    outline: str | None = None  # a COCO `segmentation`, as JSON: polygons, or compressed or uncompressed RLE
    iscrowd: bool = False
    attributes: str | None = None  # a JSON object, such as {"difficult": "1"}
    native: str | None = None  # a JSON object of the fields that only COCO has
    fault: str | None = None  # the reason that the object is invalid


class MaskAnnotation(Struct):
    """A segmentation mask. Its pixels are loaded on demand, because all masks together may not fit in memory."""

    load: Callable[[], MaskValues]
    legend: Mapping[int, str]  # pixel value -> class, for at least the values in the mask
    colours: Mapping[int, int] = {}  # pixel value -> 0xRRGGBB


class RasterisationConfig(Struct):
    """The pixel values to use when shapes are rasterised into a mask."""

    values: Mapping[str, int]  # class -> pixel value
    colours: Mapping[int, int]  # pixel value -> 0xRRGGBB
    background_class: str  # the class of the pixels that no shape covers


class Suggestion(Struct):
    """A model's predicted class, for display in a labelling tool."""

    label: str
    confidence: float
    model: str


class ImageAnnotation(Struct):
    """One annotator's annotation of one image.

    None means not annotated; an empty list of `tags` or `shapes` confirms that the image has none.
    """

    name: str  # the image's name in the annotation file
    file: str = ""  # the annotation file, relative to the directory that was read
    aliases: tuple[str, ...] = ()  # other names to try if `name` matches no sample
    is_sidecar: bool = False  # `name` is the annotation file's own path without its extension, as in YOLO
    frame: int | None = None  # the frame index, if `name` is a video
    sample_id: str | None = None
    width: int = 0  # as declared in the file; 0 if not declared
    height: int = 0
    is_relative: bool = False  # coordinates are fractions of the image size
    has_rotated_boxes: bool = False  # import only: a polygon of four vertices may be a rotated box
    is_upright: bool = False  # import only: the tool draws on the upright image, whatever size it declares
    split: str | None = None
    meta: str | None = None  # a JSON object
    annotator: str | None = None
    label_set: str | None = None
    source: str | None = None
    label: str | None = None
    tags: list[str] | None = None
    shapes: list[Shape] | None = None
    mask: MaskAnnotation | None = None
    native: str | None = None  # a JSON object of format-specific fields, preserved for export
    rasterisation: RasterisationConfig | None = None  # import only: store the shapes as a mask
    is_suggestion: bool = False  # import only: a model's prediction that nobody has accepted
    score: float | None = None  # import only: a confidence score for the label, or for all the shapes
    has_scores: bool = False  # import only: it may be a model's output, so it must not replace an annotation
    is_verified: bool = False  # import only: the labelling tool records that a person drew, edited or submitted it
    suggestion: Suggestion | None = None  # export only
    suggested_tags: tuple[Suggestion, ...] = ()  # export only
    suspect_tags: tuple[str, ...] = ()  # from the lake only: the tags, present or absent, that `clean` withholds

    @property
    def is_annotated(self) -> bool:
        """Whether it has a class label, tags, shapes or a mask, or confirms that there are no tags or shapes."""
        return bool(self.label or self.mask) or self.tags is not None or self.shapes is not None


class VideoAnnotation(Struct):
    """One annotator's class codes for every frame of a video."""

    video: str
    file: str
    annotator: str
    codes: Any  # an integer array (entries,)
    times: Any  # a float array (entries,) of timestamps, or None if the file has none


class ClassInfo(Struct):
    """A class of one task."""

    task: str
    label: str
    value: int | None = None  # the pixel value in a mask
    colour: int | None = None  # 0xRRGGBB
    native: str | None = None  # a JSON object of format-specific fields, preserved for export
    label_set: str | None = None


@dataclass(frozen=True)
class AnnotationProblem:
    """An annotation that was not imported."""

    file: str  # the annotation file
    name: str  # the image's name in that file
    reason: str  # why it was skipped


@dataclass
class ParsedAnnotations:
    """The contents of the files of one format."""

    format: str = ""
    items: list[ImageAnnotation] = field(default_factory=list)
    tracks: list[VideoAnnotation] = field(default_factory=list)
    classes: list[ClassInfo] = field(default_factory=list)  # the declared classes, in order
    label_choices: set[str] = field(default_factory=set)  # the class labels that are choices, not free text
    credits: str | None = None  # a COCO file's `info` and `licenses`, as JSON
    problems: list[AnnotationProblem] = field(default_factory=list)
    unsupported_counts: Counter[str] = field(default_factory=Counter)  # description of unsupported content -> count
    interpreted_counts: Counter[str] = field(default_factory=Counter)  # description of an inferred meaning -> count
    unreadable_files: dict[str, str] = field(default_factory=dict)  # URI of an unreadable file -> reason
    consumed_uris: set[str] = field(default_factory=set)  # the files that were read or are masks
    digest: Any = field(default_factory=hashlib.sha256)  # a running hash of the bytes that were read


@dataclass
class ExportSelection:
    """The input of a writer. An item's `name` is its image's path in the export, and its size is the upright one."""

    items: list[ImageAnnotation]
    classes: list[ClassInfo]
    tasks: list[str]
    credits: str | None = None  # as in ParsedAnnotations
    lost: Counter[str] = field(default_factory=Counter)  # description of omitted or changed information -> count

    def get_classes(self, task: str) -> list[ClassInfo]:
        return [class_info for class_info in self.classes if class_info.task == task]

    def get_class_names(self, task: str) -> list[str]:
        return [class_info.label for class_info in self.get_classes(task)]


def encode_json(fields: Any) -> str | None:
    """Return `fields` as JSON, or None for an empty object or list, so that the usual case stores nothing."""
    return msgspec.json.encode(fields).decode() if fields else None


def decode_json(text: str | None) -> Any:
    """Return the value of the JSON `text`, or an empty dict for None."""
    return msgspec.json.decode(text) if text else {}


def round_coordinate(coordinate: float) -> int | float:
    """Round to nine decimals, which removes floating-point error, and return a whole number as an int."""
    billionths = round(coordinate * 1e9)
    return billionths / 1e9 if billionths % 10**9 else billionths // 10**9
