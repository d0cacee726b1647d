"""Reading a file, a directory, a data frame or arrays of predictions, with the codecs that `label` uses."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from siftlake.commands.models import ImportPredictionsOptions
from siftlake.errors import SiftlakeError, format_names
from siftlake.formats.annotation_directory import read_annotation_directory
from siftlake.formats.annotation_file import detect_format, read_annotation_file
from siftlake.formats.annotations.documents import Document, read_file_head, translate_parse_errors
from siftlake.formats.annotations.mask_conversion import VOID_VALUE
from siftlake.formats.annotations.schema import VOID, AnnotationProblem, ImageAnnotation, ParsedAnnotations
from siftlake.formats.codecs import coco, coco_results, prediction_arrays
from siftlake.formats.codecs.yolo import discovery as yolo_discovery
from siftlake.formats.codecs.yolo import reader as yolo_reader
from siftlake.formats.paths.listing import list_files
from siftlake.formats.paths.name_matcher import NameMatcher
from siftlake.formats.s3_staging import fetch_local_copy
from siftlake.formats.tables.geometry_table import BOX_FORMAT, GeometryTable
from siftlake.formats.tables.label_table import VideoLookup
from siftlake.formats.tables.probability_table import (
    ClassProbabilities,
    find_prediction_column,
    read_probabilities,
    validate_probabilities,
)
from siftlake.formats.tables.sample_column import RowMatcher
from siftlake.formats.tables.sample_table import describe_row_matches
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import MARKER_FILE_NAME
from siftlake.media.files import resolve_location
from siftlake.pipelines.datasets.source_listing import unpack_label_source
from siftlake.pipelines.labels.image_transforms import ImageTransforms
from siftlake.pipelines.labels.label_files import get_annotation_root, is_label_table
from siftlake.pipelines.labels.sample_lookup import load_frame_times, load_sampled_frames, load_video_files
from siftlake.pipelines.labels.table_import import TableInput
from siftlake.pipelines.models.importing import spatial_conversion
from siftlake.pipelines.models.importing.class_matching import ClassMatcher, ClassNames, list_category_names
from siftlake.pipelines.models.importing.image_matching import join_coco_images, match_items, resolve_coco_image_ids
from siftlake.pipelines.models.importing.prediction_set import ImportReport, PredictionSet
from siftlake.pipelines.models.importing.probability_conversion import convert_probabilities
from siftlake.tasks import CLASSIFY, DETECT, SEGMENT, TAG, TASK_SPECS

TABLE_FORMAT = "probability table"
# These list only the images that have a box. So does COCO's results format, unless `annotations` lists the rest.
FORMATS_WITHOUT_EMPTY_IMAGES = (yolo_discovery.FORMAT, BOX_FORMAT, "Pascal VOC", "LabelMe")
UNLISTED_CLASS_FAULTS = (coco.UNLISTED_CATEGORY_FAULT, yolo_reader.UNLISTED_CLASS_FAULT)


@dataclass
class PredictionReader:
    """Reads and validates `options.file` in full, without writing to the lake."""

    snapshot: Snapshot
    options: ImportPredictionsOptions
    samples: pl.DataFrame  # `id`, `path`, `origin`, `split`, `width` and `height` of those that it may refer to
    classes: ClassMatcher
    report: ImportReport

    def read_predictions(self) -> PredictionSet:
        """Return the predictions that match a sample. Raise SiftlakeError if any part of the source is damaged."""
        source: Any = self.options.file
        if isinstance(source, str | PathLike):
            return self._read_path(source)
        if isinstance(source, Mapping):
            return self._read_arrays(source)
        if isinstance(source, list | tuple) and all(isinstance(entry, Mapping) for entry in source[:1]):
            parsed = ParsedAnnotations(coco_results.FORMAT)
            with translate_parse_errors("The list", parsed.format):
                coco_results.convert_results(source, "the list", parsed)
            return self._read_coco_results(parsed)
        if isinstance(source, list | tuple) or (hasattr(source, "ndim") and not hasattr(source, "columns")):
            raise SiftlakeError("An array does not name its images. Pass `dict(zip(paths, array))`.")
        return self._read_table(TableInput.from_argument(source))

    def _read_path(self, location: Any) -> PredictionSet:
        path = fetch_local_copy(unpack_label_source(self.snapshot.lake, location, self.options.progress))
        if not path.exists():
            raise SiftlakeError(f"There is no file or directory at {path}.")
        if is_label_table(path, None):
            return self._read_table(TableInput(path, resolve_location(location)))
        root = get_annotation_root(path)
        if path.is_dir() or path.suffix.lower() in yolo_reader.YAML_SUFFIXES:
            images = self.samples.with_columns(id="origin")
            listing = list_files(root, MARKER_FILE_NAME)
            return self._convert_parsed(
                read_annotation_directory(root, listing, images, self.classes.choose_mask_classes), root
            )
        if read_file_head(path).lstrip().startswith("[") and not detect_format(path):
            parsed = ParsedAnnotations(coco_results.FORMAT)
            with translate_parse_errors(path.name, parsed.format):
                coco_results.read_results(Document(root, path.name, parsed))
            return self._read_coco_results(parsed)
        return self._convert_parsed([read_annotation_file(path)], root)

    def _read_coco_results(self, parsed: ParsedAnnotations) -> PredictionSet:
        if not parsed.items:
            raise SiftlakeError("The list of results is empty, so there is nothing to import.")
        self._check_task(DETECT)
        labels = _collect_box_labels(parsed.items)
        names = {} if _are_ids(labels) else {label: label for label in labels}
        if self.options.annotations is None:
            resolve_coco_image_ids(self.snapshot, parsed, self.samples, self.options.label_set, self.report)
            names = names or self.classes.name_category_ids(DETECT, labels, is_coco=True)
            return replace(self._convert_boxes(parsed, None, names), omits_empty_images=True)
        path = fetch_local_copy(self.options.annotations)
        coco_file = read_annotation_file(path)
        if coco_file.format != "COCO":
            raise SiftlakeError(f"--annotations takes a COCO file, and {path.name} is {coco_file.format}.")
        join_coco_images(parsed, coco_file, self.report)
        if not names and (self.classes.declared or not (names := list_category_names(coco_file.classes))):
            names = self.classes.name_category_ids(DETECT, labels, is_coco=True)
        return self._convert_boxes(parsed, path.parent, names)

    def _read_arrays(self, values: Mapping[Any, Any]) -> PredictionSet:
        if not values:
            raise SiftlakeError("The mapping of predictions is empty, so there is nothing to import.")
        parsed = ParsedAnnotations(prediction_arrays.FORMAT)
        with translate_parse_errors("The mapping", "predictions"):
            task = self.options.task or prediction_arrays.infer_task(values)
            if task == DETECT:
                prediction_arrays.convert_boxes(values, parsed)
            elif task == SEGMENT:
                prediction_arrays.convert_masks(values, self.classes.choose_mask_classes(), parsed)
            else:
                matrix = prediction_arrays.stack_probabilities(values)
        if TASK_SPECS[task].is_spatial:
            return self._convert_parsed([parsed], None)
        task = self._choose_image_level_task()
        names = pl.Series(list(map(str, values)))
        rows = describe_row_matches(RowMatcher(NameMatcher(self.samples)).match_rows(names)).with_columns(name=names)
        class_ids = list(map(str, range(matrix.shape[1])))
        probabilities = validate_probabilities("the mapping", rows, class_ids, matrix, task == CLASSIFY)
        return self._convert_probabilities(probabilities, task, prediction_arrays.FORMAT, "")

    def _read_table(self, source: TableInput) -> PredictionSet:
        videos = VideoLookup(load_frame_times(self.snapshot), load_sampled_frames(self.snapshot))
        files = pl.concat([self.samples.select("id", "path", "origin"), load_video_files(self.snapshot)])
        table = source.read_table(NameMatcher(files), None, videos)
        class_index = find_prediction_column(table)
        class_header = None if class_index is None else table.header[class_index]
        if geometry := GeometryTable.from_table(table, class_header, videos.times):
            sizes = self.samples.select("width", "height", sample_id="id")
            parsed = geometry.read_annotations(sizes, self.classes.choose_mask_classes())
            self.report.unmatched_images += parsed.problems
            parsed.problems = []
            return self._convert_parsed([parsed], None)
        task = self._choose_image_level_task()
        probabilities = read_probabilities(table, self.classes.known_names, task == CLASSIFY)
        return self._convert_probabilities(probabilities, task, TABLE_FORMAT, table.name)

    def _choose_image_level_task(self) -> str:
        """Probabilities are of tags if `task` says so, or if the label set has tags and no class labels."""
        self._check_task(CLASSIFY, TAG)
        has_only_tags = self.classes.list_current_names(TAG) and not self.classes.list_current_names(CLASSIFY)
        return self.options.task or (TAG if has_only_tags else CLASSIFY)

    def _check_task(self, *tasks: str) -> None:
        if self.options.task not in (None, *tasks):
            description = TASK_SPECS[tasks[0]].description
            raise SiftlakeError(f"These predictions are {description}, so --task cannot be {self.options.task}.")

    def _convert_probabilities(
        self, probabilities: ClassProbabilities, task: str, format_name: str, file_name: str
    ) -> PredictionSet:
        rows = probabilities.rows
        is_matched = rows["sample_id"].is_in(self.samples["id"].implode()).fill_null(False)
        unmatched = rows.filter(~is_matched).select("name", pl.col("reason").fill_null("is a video, and not a frame"))
        self.report.unmatched_images += [AnnotationProblem(file_name, *row) for row in unmatched.iter_rows()]
        matched = probabilities._replace(
            rows=rows.filter(is_matched), values=probabilities.values[is_matched.to_numpy()]
        )
        return convert_probabilities(matched, task, format_name, self.options.threshold, self.classes)

    def _convert_parsed(self, annotations: Sequence[ParsedAnnotations], root: Path | None) -> PredictionSet:
        """Convert the boxes or the masks of the one format in `annotations` that has any."""
        _check_readable(annotations)
        candidates = {
            (task, parsed.format): replace(parsed, items=items)
            for parsed in annotations
            for task in (DETECT, SEGMENT)
            if (
                items := [item for item in parsed.items if getattr(item, TASK_SPECS[task].annotation_field) is not None]
            )
        }
        if not candidates:
            raise SiftlakeError("The source has no boxes or masks. Pass class probabilities as a table.")
        self._check_task(*(task for task, _ in candidates))
        keys = [key for key in candidates if self.options.task in (None, key[0])]
        if len(keys) > 1:
            found = format_names(f"{TASK_SPECS[task].description} in {format_name}" for task, format_name in keys)
            raise SiftlakeError(f"The source has {found}. Pass --task, or a path that holds only the predictions.")
        parsed = candidates[keys[0]]
        if keys[0][0] == SEGMENT:
            return self._convert_masks(parsed, root)
        predictions = self._convert_boxes(parsed, root, self._name_box_labels(parsed))
        return replace(predictions, omits_empty_images=parsed.format in FORMATS_WITHOUT_EMPTY_IMAGES)

    def _name_box_labels(self, parsed: ParsedAnnotations) -> ClassNames:
        """Return the class name of each label in `parsed`, omitting the ids that its own class list lacks."""
        labels = _collect_box_labels(parsed.items)
        listed_labels = list(dict.fromkeys(info.label for info in parsed.classes if info.task == DETECT))
        if parsed.format == yolo_discovery.FORMAT:
            if _are_ids(listed_labels):
                return self.classes.name_indices(DETECT, labels)
            if self.classes.declared:
                names = self.classes.name_indices(DETECT, ())
                class_ids = {label: str(index) for index, label in enumerate(listed_labels)}
                return {
                    label: names[key]
                    for label in [*listed_labels, *labels]
                    if (key := class_ids.get(label, label)) in names
                }
        if listed_labels:
            return {label: label for label in listed_labels}
        if _are_ids(labels):
            return self.classes.name_category_ids(DETECT, labels)
        return {label: label for label in sorted(labels)}

    def _convert_boxes(self, parsed: ParsedAnnotations, root: Path | None, names: ClassNames) -> PredictionSet:
        for shape in (shape for item in parsed.items for shape in item.shapes or ()):
            shape.fault = None if shape.fault in UNLISTED_CLASS_FAULTS else shape.fault
        spellings = self.classes.spell_names(names.values())
        names = {label: spellings[name] for label, name in names.items()}
        items, transforms = self._match_items(parsed, root), ImageTransforms(self.snapshot)
        return spatial_conversion.convert_boxes(items, parsed.format, names, transforms, self.report)

    def _convert_masks(self, parsed: ParsedAnnotations, root: Path | None) -> PredictionSet:
        items, transforms = self._match_items(parsed, root), ImageTransforms(self.snapshot)
        legends = {id(item.mask.legend): item.mask.legend for item in items if item.mask}.values()  # mostly shared
        labels = [info.label for info in parsed.classes if info.task == SEGMENT]
        names = self.classes.spell_names(labels + [label for legend in legends for label in legend.values()])
        void_values = {value for legend in legends for value, label in legend.items() if label == VOID}
        unnamed_values = void_values - self.classes.named_mask_values - {VOID_VALUE}
        return spatial_conversion.convert_masks(items, parsed.format, names, unnamed_values, transforms, self.report)

    def _match_items(self, parsed: ParsedAnnotations, root: Path | None) -> list[ImageAnnotation]:
        counts = parsed.interpreted_counts + Counter(
            {f"Left out, {key}": count for key, count in parsed.unsupported_counts.items()}
        )
        self.report.notes += [f"{description}: {count:,}." for description, count in counts.items()]
        return match_items(self.snapshot, parsed.items, self.samples, root, self.report)


def _check_readable(annotations: Sequence[ParsedAnnotations]) -> None:
    reasons = [f"{uri}: {reason}" for parsed in annotations for uri, reason in parsed.unreadable_files.items()]
    reasons += [f"{problem.file}: {problem.reason}" for parsed in annotations for problem in parsed.problems]
    if reasons:
        raise SiftlakeError(f"Nothing was imported, because some files cannot be read: {format_names(reasons, 3)}.")


def _collect_box_labels(items: Sequence[ImageAnnotation]) -> set[str]:
    return {shape.label for item in items for shape in item.shapes or ()}


def _are_ids(labels: Collection[str]) -> bool:
    return all(label.lstrip("-").isdecimal() for label in labels)
