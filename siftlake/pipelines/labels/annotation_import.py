"""Import of parsed annotation files: each item is matched to a sample, and what is new is appended."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl
from msgspec import structs

from siftlake.formats.annotations.mask_conversion import plan_rasterisation
from siftlake.formats.annotations.schema import AnnotationProblem, ClassInfo, ImageAnnotation, ParsedAnnotations
from siftlake.formats.annotations.tag_rules import TagRules, assign_choice_task
from siftlake.formats.paths.annotation_matcher import AnnotationMatcher
from siftlake.formats.tables.prediction_scores import mark_predictions
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.annotation_loading import declare_classes, load_classes
from siftlake.pipelines.labels.annotation_writer import AnnotationWriter, GeometryCounts
from siftlake.pipelines.labels.class_names import resolve_class_names
from siftlake.pipelines.labels.deduplication import OriginAliases
from siftlake.pipelines.labels.frame_labels import FrameLabelImporter
from siftlake.pipelines.labels.import_counts import add_counts
from siftlake.pipelines.labels.import_history import FileImport
from siftlake.pipelines.labels.label_writer import LabelCounts, declare_splits, write_labels, write_metadata
from siftlake.pipelines.labels.provenance import LabelProvenance
from siftlake.pipelines.labels.sample_lookup import find_item_samples
from siftlake.pipelines.labels.scored_annotations import drop_scored_replacements
from siftlake.pipelines.labels.tag_writer import import_tags, load_tag_rules
from siftlake.progress import Progress, ignore_progress
from siftlake.tasks import DETECT, SEGMENT, TAG, TASK_SPECS

LABELLING_TOOL_FORMATS = ("CVAT", "Label Studio")


@dataclass(kw_only=True)
class AnnotationCounts(GeometryCounts):
    """The outcome of importing annotation files."""

    formats: list[str] = field(default_factory=list)  # the formats that were read
    classes: list[str] = field(default_factory=list)  # the classes of the boxes and masks
    unlabelled: int = 0  # images that the files list without an annotation
    suggestions: int = 0  # a model's scored or unaccepted suggestions, which were not imported
    unsampled: int = 0  # annotated video frames that are not samples
    disputed: int = 0  # frames that are excluded because their annotators disagree
    near_change: int = 0  # frames that are excluded because they are within `margin` of a label change
    left_out: dict[str, int] = field(default_factory=dict)  # the count of each kind of unsupported content
    interpreted: dict[str, int] = field(default_factory=dict)  # the count of each meaning that had to be inferred


@dataclass
class AnnotationImporter:
    """Performs one import into `run`."""

    run: Run
    samples: pl.DataFrame  # `id`, `path`, `origin` and `split` of the samples that the files may refer to
    root: Path  # the directory to which each item's `file` is relative
    provenance: LabelProvenance
    frame_labels: FrameLabelImporter
    accept_suggestions: bool = False
    overrides_splits: bool = False  # the files came with the images, so they may move a sample to another split
    tag_rules: TagRules = field(default_factory=TagRules)
    progress: Progress = ignore_progress

    def __post_init__(self) -> None:
        self.matched_count = 0  # items that refer to exactly one sample, or to an unsampled frame of one video
        self._counts = AnnotationCounts()
        self._declared_splits: dict[str, str] = {}  # by sample id
        self._unsupported_counts = Counter[str]()
        self._format_by_key: dict[object, str] = {}

    def import_annotations(
        self, annotations: list[ParsedAnnotations], location: Path
    ) -> tuple[LabelCounts | None, AnnotationCounts]:
        """Import `annotations`, one entry per format, which were read from the file or directory `location`.

        Return the counts of class labels and tags, or None if there are none, and the counts of everything else.
        """
        counts = self._counts
        digest = "+".join(parsed.digest.hexdigest() for parsed in annotations)
        for parsed in annotations:
            if parsed.format in LABELLING_TOOL_FORMATS:
                rules = load_tag_rules(self.run.get_snapshot(), self.tag_rules, self.provenance.label_set)
                assign_choice_task(parsed, rules)
        if any(item.tags is not None for parsed in annotations for item in parsed.items):
            digest += f"+{TAG}"  # the same file can be imported as class labels too
        file_import = FileImport(self.run, location, digest, self.provenance, self.accept_suggestions)
        items, classes = self._merge_formats(annotations, self._select_items(annotations, file_import.earlier_run_ids))
        aliases = file_import.find_origin_aliases(self.root, {item.file for item in items})
        unseen_ids = set(file_import.find_unseen_samples()) | file_import.find_edited_samples(aliases)

        if unseen_ids and any(item.tags is not None for item in items):  # first, so that they keep their order
            declare_classes(self.run, [entry for entry in classes if entry.task == TAG], self.provenance.label_set)
        label_counts = self._write_labels(items, unseen_ids, annotations, aliases)
        counts.disputed, counts.near_change = self.frame_labels.exclude_ambiguous_frames(self.run)

        spatial_items = [item for item in items if item.shapes is not None or item.mask]
        counts.unchanged = sum(item.sample_id not in unseen_ids for item in spatial_items)
        writer = AnnotationWriter(self.run, self.provenance, counts, aliases=aliases)
        writer.write_annotations([item for item in spatial_items if item.sample_id in unseen_ids], self.progress)
        classes += writer.get_used_classes()
        counts.classes = list(dict.fromkeys(entry.label for entry in classes if TASK_SPECS[entry.task].is_spatial))

        has_only_suggestions = counts.suggestions and not (items or self._declared_splits)
        if self.matched_count and unseen_ids and not has_only_suggestions:
            declare_classes(self.run, classes, self.provenance.label_set)
            self._write_splits_and_metadata(items, unseen_ids)
            self._write_credits(annotations)
            file_import.write_record()
        return label_counts, counts

    def _select_items(
        self, annotations: list[ParsedAnnotations], earlier_run_ids: list[str]
    ) -> list[list[ImageAnnotation]]:
        """Return, for each format, the items that match one sample and are not a model's unaccepted output."""
        snapshot = self.run.get_snapshot()
        matcher = AnnotationMatcher(self.samples, self.root)
        matched_groups = []
        for parsed in annotations:
            parsed.items += self.frame_labels.create_frame_annotations(snapshot, parsed)
            if not self.accept_suggestions:
                mark_predictions(parsed.items)
            matched_groups.append(list(self._match_items(parsed, matcher)))
        selected_groups = drop_scored_replacements(snapshot, matched_groups, self.provenance.label_set, earlier_run_ids)
        self._counts.suggestions += sum(map(len, matched_groups)) - sum(map(len, selected_groups))
        return selected_groups

    def _match_items(self, parsed: ParsedAnnotations, matcher: AnnotationMatcher) -> Iterator[ImageAnnotation]:
        """Yield the non-empty items that match exactly one sample, with `sample_id` set, and count the others."""
        matches = find_item_samples(self.run.get_snapshot(), parsed.items, matcher)
        for item, ids in zip(parsed.items, matches, strict=True):
            has_content = item.is_annotated or bool(item.meta)
            if ids is None:
                self.matched_count += 1
                self._counts.unsampled += has_content
            elif len(ids) == 1:
                self.matched_count += 1
                item.sample_id = ids[0]
                if item.split and not (item.is_suggestion and item.has_scores):
                    self._declared_splits.setdefault(ids[0], item.split)
                is_unaccepted = item.is_suggestion and not self.accept_suggestions
                self._counts.suggestions += is_unaccepted
                self._counts.unlabelled += not has_content and parsed.format in (*LABELLING_TOOL_FORMATS, "COCO")
                if has_content and not is_unaccepted:
                    yield item
            elif has_content:
                noun = "sample" if item.frame is None else "video"
                reason = f"matches {len(ids)} {noun}s" if ids else f"matches no {noun}"
                self._counts.problems.append(AnnotationProblem(item.file, item.name, reason))

    def _merge_formats(
        self, annotations: list[ParsedAnnotations], item_groups: list[list[ImageAnnotation]]
    ) -> tuple[list[ImageAnnotation], list[ClassInfo]]:
        """Return the items of all formats without conflicts, and the classes that the formats in use declare."""
        counts = self._counts
        merged_items: list[ImageAnnotation] = []
        classes: list[ClassInfo] = []
        for parsed, group in zip(annotations, item_groups, strict=True):
            items = self._drop_conflicts(parsed, group)
            if parsed.format in LABELLING_TOOL_FORMATS:
                self._mark_for_rasterisation(parsed, items)
            merged_items += items
            if items or not (merged_items or counts.suggestions):
                classes += parsed.classes
            if items or parsed.unreadable_files or any(item.is_suggestion or item.has_scores for item in parsed.items):
                counts.formats.append(parsed.format)
            counts.problems += parsed.problems
            counts.problems += [AnnotationProblem(uri, "", reason) for uri, reason in parsed.unreadable_files.items()]
            self._unsupported_counts += parsed.unsupported_counts
        counts.left_out = dict(+self._unsupported_counts)
        counts.interpreted = dict(sum((parsed.interpreted_counts for parsed in annotations), Counter()))
        return merged_items, classes

    def _drop_conflicts(self, parsed: ParsedAnnotations, items: list[ImageAnnotation]) -> list[ImageAnnotation]:
        """Return at most one item for each sample, annotator and kind of annotation.

        If two items of one format differ, both are dropped. Between formats, the earlier one takes precedence.
        """
        items_by_key: dict[object, ImageAnnotation] = {}
        conflicting_keys = set()
        for item in items:
            kind = bool(item.label), item.tags is not None, item.shapes is not None, bool(item.mask)
            key = item.sample_id, item.label_set, item.annotator, item.source, kind
            first_format = self._format_by_key.setdefault(key, parsed.format)
            if first_format != parsed.format:
                self._unsupported_counts[f"{parsed.format} annotations of images that {first_format} has too"] += 1
                continue
            first_item = items_by_key.setdefault(key, item)
            if first_item is not item and (item.mask or not _has_same_content(first_item, item)):
                conflicting_keys.add(key)
                reason = f"{first_item.file} has a different annotation for its sample"
                parsed.problems.append(AnnotationProblem(item.file, item.name, reason))
        if self.provenance.annotator and len({item.annotator for item in items} - {None}) == 1:
            for item in items:
                item.annotator = None  # the labelling tool's id for the person whom --annotator names
        return [item for key, item in items_by_key.items() if key not in conflicting_keys]

    def _mark_for_rasterisation(self, parsed: ParsedAnnotations, items: list[ImageAnnotation]) -> None:
        """Masks are exported to labelling tools as regions, so in a label set of masks, convert regions back."""
        known_classes = load_classes(self.run.get_snapshot(), self.provenance.label_set)
        mask_classes = [entry for entry in known_classes if entry.task == SEGMENT]
        if not mask_classes or any(entry.task == DETECT for entry in known_classes):
            return
        used_labels = {shape.label for item in items for shape in item.shapes or ()}
        new_labels = sorted(used_labels - {entry.label for entry in mask_classes})
        parsed.classes, config = plan_rasterisation(mask_classes + [ClassInfo(SEGMENT, label) for label in new_labels])
        for item in items:
            if item.shapes is not None and all(shape.outline for shape in item.shapes):
                item.rasterisation = config

    def _write_labels(
        self,
        items: list[ImageAnnotation],
        unseen_ids: set[str],
        annotations: list[ParsedAnnotations],
        aliases: OriginAliases,
    ) -> LabelCounts | None:
        """Write the class labels and the tags of `items`."""
        schema = dict.fromkeys(("sample_id", "label", "label_set", "annotator", "source", "origin"), pl.String)
        values = [
            (item.sample_id, item.label, item.label_set, item.annotator, item.source, item.file, item.tags)
            for item in items
            if item.label or item.tags is not None
        ]
        rows = pl.DataFrame(values, {**schema, "tags": pl.List(pl.String)}, orient="row").with_columns(
            pl.col("label_set").fill_null(self.provenance.label_set), is_unseen=pl.col("sample_id").is_in(unseen_ids)
        )
        declared_labels = [(parsed.format, label) for parsed in annotations for label in parsed.label_choices]
        label_counts = tag_counts = None
        if len(label_rows := rows.drop_nulls("label").drop("tags")):
            label_rows, spellings = resolve_class_names(
                self.run.get_snapshot(), label_rows, "annotator", declared_labels
            )
            label_counts = write_labels(self.run, label_rows, self.provenance, may_be_export=True, aliases=aliases)
            label_counts = replace(label_counts, spellings=spellings)
        if rows["tags"].count():
            tag_rows = rows.drop("label")
            tag_counts = import_tags(self.run, tag_rows, self.provenance, declared=declared_labels, aliases=aliases)
        return add_counts(label_counts, tag_counts)

    def _write_splits_and_metadata(self, items: list[ImageAnnotation], unseen_ids: set[str]) -> None:
        def build_unseen_rows(column: str, value_by_id: dict[str, str]) -> pl.DataFrame:
            rows = pl.DataFrame(list(value_by_id.items()), {"sample_id": pl.String, column: pl.String}, orient="row")
            return rows.filter(pl.col("sample_id").is_in(unseen_ids))

        splits = build_unseen_rows("split", self._declared_splits)
        if not self.overrides_splits:
            splits = splits.join(self.samples.drop_nulls("split"), left_on="sample_id", right_on="id", how="anti")
        declare_splits(self.run, splits)
        metadata = {str(item.sample_id): item.meta for item in items if item.meta}
        write_metadata(self.run, build_unseen_rows("meta", metadata))

    def _write_credits(self, annotations: list[ParsedAnnotations]) -> None:
        credits = next((parsed.credits for parsed in annotations if parsed.credits), None)
        query = "SELECT native FROM _credits WHERE _in_scope(dataset)"
        if credits and credits not in self.run.get_snapshot().query_frame(query)["native"]:
            self.run.write("credits", pl.DataFrame({"dataset": [self.run.record.dataset], "native": [credits]}))


def _has_same_content(first: ImageAnnotation, second: ImageAnnotation) -> bool:
    """Compare labels and shapes, ignoring COCO's ids, which differ between otherwise equal files."""

    def describe_shapes(item: ImageAnnotation) -> list[str]:
        return [repr(structs.replace(shape, native=None)) for shape in item.shapes or ()]  # as text, NaN equals NaN

    return (first.label, first.tags) == (second.label, second.tags) and describe_shapes(first) == describe_shapes(
        second
    )
