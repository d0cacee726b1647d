"""Matching the class names and class ids of imported predictions to the classes of a label set."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike

import polars as pl

from siftlake.commands.base import PathArgument
from siftlake.errors import SiftlakeError, format_names
from siftlake.formats.annotations.documents import Document, translate_parse_errors
from siftlake.formats.annotations.mask_conversion import VOID_VALUE
from siftlake.formats.annotations.schema import ClassInfo, ParsedAnnotations, decode_json
from siftlake.formats.codecs.coco import normalise_id
from siftlake.formats.codecs.masks.class_table import read_class_table
from siftlake.formats.codecs.yolo.reader import YAML_SUFFIXES, read_config
from siftlake.formats.paths.escaping import disambiguate_class_names
from siftlake.formats.s3_staging import fetch_local_copy
from siftlake.formats.tables.class_spelling import resolve_spellings
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.annotation_loading import load_classes
from siftlake.pipelines.labels.class_names import load_known_classes
from siftlake.pipelines.models.importing.prediction_set import ImportReport
from siftlake.tasks import DETECT, SEGMENT

CLASS_FILE_SUFFIXES = (*YAML_SUFFIXES, ".txt", ".names", ".labels", ".csv", ".tsv", ".xlsx")
MAX_DESCRIBED_IDS = 8

type ClassNames = dict[str, str]  # by class id, as text


def read_declared_classes(classes: Sequence[str] | PathArgument | None) -> list[ClassInfo]:
    """Return the classes of the option `classes`, each with its id as `value`."""
    texts = (
        [str(classes)] if isinstance(classes, str | PathLike) else list(map(str, () if classes is None else classes))
    )
    if len(texts) == 1 and texts[0].lower().endswith(CLASS_FILE_SUFFIXES):
        path = fetch_local_copy(texts[0])
        document = Document(path.parent, path.name, ParsedAnnotations())
        with translate_parse_errors(path.name, "a list of classes"):
            if path.suffix.lower() in (".txt", ".csv", ".tsv", ".xlsx"):
                return read_class_table(document)
            texts = read_config(document).class_names
    elif len(texts) == 1:
        texts = texts[0].split(",")
    with translate_parse_errors("--classes", "a list of classes"):
        names = disambiguate_class_names(texts, range(len(texts)))
    return [ClassInfo(SEGMENT, name, index) for index, name in enumerate(names)]


def list_category_names(classes: Iterable[ClassInfo]) -> ClassNames:
    """Return the names of those of `classes` that came from a COCO file, by category id."""
    category_ids = ((decode_json(info.native).get("id"), info.label) for info in classes)
    return {normalise_id(category_id): label for category_id, label in category_ids if category_id is not None}


@dataclass
class ClassMatcher:
    """Names class ids, and spells class names as `label_set` does."""

    snapshot: Snapshot
    label_set: str
    declared: list[ClassInfo]  # from the option `classes`
    report: ImportReport
    named_mask_values: set[int | None] = field(default_factory=set)  # of every table that was chosen for masks

    @cached_property
    def known_names(self) -> dict[str, str]:
        """The current name of every class name that the label set has stored."""
        return load_known_classes(self.snapshot, self.label_set)

    @cached_property
    def _current_classes(self) -> list[ClassInfo]:
        return load_classes(self.snapshot, self.label_set)

    def list_current_names(self, task: str) -> list[str]:
        """Return the label set's classes for `task`, in the order of their ids."""
        return [info.label for info in self._current_classes if info.task == task]

    def spell_names(self, names: Iterable[str]) -> dict[str, str]:
        """Return the label set's current spelling of each of `names`, or the name itself if it has no such class."""
        labels = pl.Series(list(dict.fromkeys(names)), dtype=pl.String)
        spelled, _ = resolve_spellings(labels, labels.clear(len(labels)), self.known_names)
        return {label: self.known_names.get(name, name) for label, name in zip(labels, spelled, strict=True)}

    def choose_mask_classes(self, directory_classes: Sequence[ClassInfo] = ()) -> list[ClassInfo]:
        """Return the table for mask values: the declared one, the one beside the masks, or the label set's."""
        classes = [*(self.declared or directory_classes or self._load_stored_classes(SEGMENT))]
        if [info.value for info in classes] == [0, VOID_VALUE]:  # a table of 0 and 1 also fits masks of 0 and 255
            classes[1].value = 1
        self.named_mask_values.update(info.value for info in classes)
        return classes

    def name_indices(self, task: str, class_ids: Collection[str]) -> ClassNames:
        """Return the names of ids that count from 0."""
        if self.declared:
            return self._declared_names
        names = self.list_current_names(task)
        if not names or set(class_ids) <= self.known_names.keys():
            return {class_id: class_id for class_id in sorted(class_ids, key=_get_natural_key)}
        return self._report_numbering(_number_names(names), "the order of the label set's classes")

    def name_channels(self, task: str, class_ids: Sequence[str]) -> ClassNames:
        """Return the names of a classifier's outputs 0, 1, ..., whose order a library may have sorted."""
        names = [info.label for info in self.declared] or self.list_current_names(task)
        is_ordered = self.declared or names == sorted(names)
        is_complete = len(names) == len(class_ids)
        is_named = not self.declared and set(class_ids) <= self.known_names.keys()
        if names and not is_named and not (is_ordered and is_complete):
            raise SiftlakeError(
                f"The predictions have {len(class_ids)} numbered classes, which cannot be assigned to "
                f"{format_names(names)}. Pass --classes with the name of each, in order."
            )
        return self.name_indices(task, class_ids)

    def name_category_ids(self, task: str, class_ids: Collection[str], is_coco: bool = False) -> ClassNames:
        """Return the names of ids that may be COCO's categories, or count from 0 or from 1.

        Raise SiftlakeError if several of these readings fit `class_ids` and disagree.
        """
        names = [info.label for info in self.declared] or self.list_current_names(task)
        categories = {} if self.declared or task != DETECT else list_category_names(self._load_stored_classes(task))
        ids = set(class_ids)
        if is_coco and categories and ids <= categories.keys():
            return categories
        if not names or (not self.declared and ids <= self.known_names.keys()) or (self.declared and not is_coco):
            return self.name_indices(task, ids)
        readings = [
            reading
            for reading in (categories, self._declared_names or _number_names(names), _number_names(names, 1))
            if reading
        ]
        fitting = [reading for reading in readings if ids <= reading.keys()]
        if len({tuple(map(reading.get, ids)) for reading in fitting}) > 1:
            remedy = "--annotations with the COCO file that defines them" if is_coco else "--classes with their names"
            raise SiftlakeError(
                f"The class ids {format_names(sorted(ids, key=_get_natural_key))} may number {format_names(names)} "
                f"from 0 or from 1. Pass {remedy}."
            )
        if not fitting and categories:
            return categories
        best_reading = max(fitting or readings, key=lambda reading: len(ids & reading.keys()))
        return self._report_numbering(best_reading, "--classes" if self.declared else "the label set's classes")

    @property
    def _declared_names(self) -> ClassNames:
        return {str(info.value): info.label for info in self.declared}

    def _load_stored_classes(self, task: str) -> list[ClassInfo]:
        """Return the classes under their stored names, so that a merged class keeps its pixel value and COCO id."""
        query = """
            SELECT task, label, unnest(properties) FROM _numbered_classes
            WHERE live AND label_set = ? AND task = ? ORDER BY class_id"""
        return [ClassInfo(*row) for row in self.snapshot.query_frame(query, self.label_set, task).iter_rows()]

    def _report_numbering(self, names: ClassNames, source: str) -> ClassNames:
        pairs = [f"{class_id} is {name!r}" for class_id, name in names.items()]
        listed = ", ".join(pairs[:MAX_DESCRIBED_IDS]) + (", and so on" if len(pairs) > MAX_DESCRIBED_IDS else "")
        self.report.notes.append(f"Class ids were named by {source}: {listed}. --classes overrides this.")
        return names


def _number_names(names: Sequence[str], first_id: int = 0) -> ClassNames:
    return {str(class_id): name for class_id, name in enumerate(names, first_id)}


def _get_natural_key(class_id: str) -> tuple[int, str]:
    return len(class_id), class_id
