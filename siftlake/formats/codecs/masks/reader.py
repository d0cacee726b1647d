"""Reads masks stored as index, palette or colour images.

A set of masks is read as a whole, because a single file may not show whether its values are indices, colours, blends
of two values, or instance ids.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from siftlake.arrays import get_evenly_spaced_indices
from siftlake.formats.annotations import geometry
from siftlake.formats.annotations.mask_conversion import VOID_VALUE, is_background
from siftlake.formats.annotations.schema import (
    BACKGROUND,
    FOREGROUND,
    VOID,
    AnnotationProblem,
    ClassInfo,
    ImageAnnotation,
    MaskAnnotation,
    ParsedAnnotations,
    Shape,
)
from siftlake.formats.codecs.masks import cityscapes, smoothing
from siftlake.formats.codecs.masks.class_keys import assign_classes, get_class_keys, is_keyed_by_colour
from siftlake.formats.codecs.masks.instances import ValueMeaning, find_void_value, infer_value_meaning
from siftlake.formats.codecs.masks.summary import GREY_STEP, MaskRuns, MaskSummary, summarise_mask_file
from siftlake.media.mask import MAX_MASK_VALUE
from siftlake.parallel import map_in_threads
from siftlake.tasks import DETECT, SEGMENT

MAX_COLOUR_COUNT = 256  # in a set without a class table; more colours come from anti-aliased edges
MAX_CACHE_BYTES = 128 * 2**20  # of run-length encoded masks per import; the other masks are decoded a second time
INSPECTED_MASK_COUNT = 16  # per set

type Summaries = dict[str, MaskSummary]  # by file
type KeysByFile = dict[str, list[int]]  # the class key of each of a summary's `values`


class MaskReader:
    """Reads sets of mask files under `root` into `parsed`."""

    def __init__(self, root: Path, parsed: ParsedAnnotations) -> None:
        self._root = root
        self._parsed = parsed
        self._free_cache_bytes = MAX_CACHE_BYTES
        self._image_stems: Mapping[str, str] = {}

    def read_mask_set(
        self, image_stems: Mapping[str, str], class_table: Sequence[ClassInfo], *, has_instances: bool = False
    ) -> None:
        """Append the items of each mask, and the classes of the set. `class_table` may be empty.

        `image_stems` maps each mask file to its path without the mask suffix and the extension. `has_instances`
        means that the files' names mark them as instance masks.
        """
        self._image_stems = image_stems
        summaries = self._summarise_files(list(image_stems))
        if not has_instances and len(class_table) <= 2 and (threshold := _find_threshold(summaries)):
            self._add_binary_masks(summaries, class_table, threshold)
            return
        for file in [file for file, summary in summaries.items() if summary.is_lossy]:
            reason = "a JPEG mask that is not one bright colour on black; JPEG changes class values, so save it as PNG"
            self._parsed.unreadable_files[str(summaries.pop(file).path)] = reason
        if not class_table:
            _check_not_smoothed(summaries)
        has_one_object_class = sum(not is_background(info) for info in class_table) <= 1
        if has_one_object_class and (has_instances or self._has_instance_ids(summaries)):
            self._add_instance_masks(summaries, class_table)
            return
        by_colour = is_keyed_by_colour(list(summaries.values()), class_table)
        keys_by_file = self._get_keys_by_file(summaries, by_colour)
        if by_colour and not class_table and (count := len(_collect_colours(summaries.values()))) > MAX_COLOUR_COUNT:
            raise _create_smoothing_error(count)
        self._add_class_masks(summaries, keys_by_file, class_table, by_colour)

    def _get_keys_by_file(self, summaries: Summaries, by_colour: bool) -> KeysByFile:
        keys_by_file = {}
        for file, summary in summaries.items():
            keys = get_class_keys(summary, by_colour)
            if keys is None:
                reason = "it is in colour, and the table of classes gives no colours"
                self._parsed.problems.append(AnnotationProblem(file, self._image_stems[file], reason))
            else:
                keys_by_file[file] = keys
        return keys_by_file

    def _add_class_masks(
        self, summaries: Summaries, keys_by_file: KeysByFile, class_table: Sequence[ClassInfo], by_colour: bool
    ) -> None:
        used_keys = sorted({key for keys in keys_by_file.values() for key in keys})
        classes = assign_classes(used_keys, class_table, by_colour, list(summaries.values()))
        pixel_values = {key: info.value or 0 for key, info in classes.items()}
        legend = {pixel_values[key]: info.label for key, info in classes.items()}
        colours = {pixel_values[key]: info.colour for key, info in classes.items() if info.colour is not None}
        expected_keys = {info.colour if by_colour else info.value for info in class_table}
        expected_keys |= {0, VOID_VALUE * GREY_STEP if by_colour else VOID_VALUE}
        for file, keys in keys_by_file.items():
            summary = summaries[file]
            if cityscapes.is_placeholder(file, (classes[key].label for key in keys)):
                self._parsed.unsupported_counts["placeholder masks of Cityscapes' test split"] += 1
                continue
            value_mapping = {value: pixel_values[key] for value, key in zip(summary.values, keys, strict=True)}
            self._add_item(file, mask=MaskAnnotation(partial(summary.load, value_mapping), legend, colours))
            if class_table and not expected_keys.issuperset(keys):
                description = "masks' values that the table of classes lacks, which count as void"
                self._parsed.unsupported_counts[description] += 1
        self._parsed.classes += sorted(classes.values(), key=lambda info: info.value or 0)

    def _add_binary_masks(self, summaries: Summaries, class_table: Sequence[ClassInfo], threshold: int) -> None:
        background, foreground = _get_binary_classes(class_table)
        classes = [background, foreground]
        legend = {info.value or 0: info.label for info in classes}
        colours = {info.value or 0: info.colour for info in classes if info.colour is not None}
        for file, summary in summaries.items():
            is_index_mask = _get_top_id(summary) == 1  # a mask of 0 and 1 among smoothed ones
            levels = summary.values if is_index_mask else map(smoothing.get_level, summary.get_colours())
            value_mapping = {
                value: classes[level >= (1 if is_index_mask else threshold)].value or 0
                for value, level in zip(summary.values, levels, strict=True)
            }
            self._add_item(file, mask=MaskAnnotation(partial(summary.load, value_mapping), legend, colours))
        self._parsed.classes += sorted(classes, key=lambda info: info.value or 0)
        description = f"Antialiased or compressed binary masks, thresholded at {threshold}"
        self._parsed.interpreted_counts[description] += len(summaries)

    def _has_instance_ids(self, summaries: Summaries) -> bool:
        value_sets = [
            set(get_class_keys(summary, by_colour=False) or summary.values) - {0, find_void_value(summary)}
            for summary in summaries.values()
        ]
        masks = (summary.load(_rank_values(summary)) for summary in _select_inspected(summaries.values()))
        meaning = infer_value_meaning(value_sets, masks)
        if meaning is ValueMeaning.AMBIGUOUS:
            description = "Masks read as class ids (if their values number objects, name their directory `instances`)"
            self._parsed.interpreted_counts[description] += len(summaries)
        return meaning is ValueMeaning.INSTANCES

    def _add_instance_masks(self, summaries: Summaries, class_table: Sequence[ClassInfo]) -> None:
        """Append each file's objects, and its mask of one foreground class."""
        background, foreground = (info.label for info in _get_binary_classes(class_table))
        legend = {0: background, 1: foreground, VOID_VALUE: VOID}
        used_values = {0, 1}
        for file, summary in summaries.items():
            void_value = find_void_value(summary)
            value_mapping = {value: VOID_VALUE if value == void_value else min(value, 1) for value in summary.values}
            used_values.update(value_mapping.values())
            outlines = geometry.encode_regions(summary.load())
            shapes = [Shape(foreground, outline=outlines[value]) for value in outlines if value_mapping.get(value) == 1]
            self._add_item(file, mask=MaskAnnotation(partial(summary.load, value_mapping), legend))
            self._add_item(file, shapes=shapes, size=summary.shape[::-1])
        self._parsed.classes += [ClassInfo(SEGMENT, legend[value], value) for value in sorted(used_values)]
        self._parsed.classes.append(ClassInfo(DETECT, foreground))
        description = "Masks read as instance ids (if their values are classes, list those in classes.csv)"
        self._parsed.interpreted_counts[description] += len(summaries)

    def _add_item(
        self,
        file: str,
        mask: MaskAnnotation | None = None,
        shapes: list[Shape] | None = None,
        size: Sequence[int] = (0, 0),
    ) -> None:
        width, height = size
        self._parsed.items.append(
            ImageAnnotation(
                self._image_stems[file], file, is_sidecar=True, width=width, height=height, shapes=shapes, mask=mask
            )
        )

    def _summarise_files(self, files: list[str]) -> Summaries:
        """Return the summary of each readable file, and record the others in `unreadable_files`."""
        outcomes = map_in_threads(summarise_mask_file, (self._root / file for file in files), chunk_size=4)
        summaries = {}
        for file, outcome in zip(files, outcomes, strict=True):
            if isinstance(outcome, str):
                self._parsed.unreadable_files[str(self._root / file)] = outcome
                continue
            self._parsed.digest.update((file + outcome.content_hash).encode())
            if outcome.runs and not self._reserve_cache(outcome.runs):
                outcome.runs = None
            summaries[file] = outcome
        return summaries

    def _reserve_cache(self, runs: MaskRuns) -> bool:
        byte_count = runs.values.nbytes + runs.lengths.nbytes
        if byte_count > self._free_cache_bytes:
            return False
        self._free_cache_bytes -= byte_count
        return True


def _select_inspected(summaries: Iterable[MaskSummary]) -> list[MaskSummary]:
    candidates = [summary for summary in summaries if len(summary.values) > 1]
    return [candidates[index] for index in get_evenly_spaced_indices(len(candidates), INSPECTED_MASK_COUNT)]


def _get_top_id(summary: MaskSummary) -> int:
    """Return the highest value of a lossless single-channel mask, and 0 for any other."""
    return 0 if summary.is_lossy or summary.colours else summary.values[-1]


def _collect_colours(summaries: Iterable[MaskSummary]) -> set[int]:
    return {colour for summary in summaries for colour in summary.get_colours()}


def _find_threshold(summaries: Summaries) -> int | None:
    """Return the lowest level of the foreground if the masks are smoothed binary ones, and otherwise None."""
    if any(summary.values[-1] > 255 and not summary.is_rgb for summary in summaries.values()):
        return None
    inspected = _select_inspected(summaries.values())
    if not any(summary.is_lossy or smoothing.has_smoothed_levels(summary.get_colours()) for summary in inspected):
        return None
    # A lossless file that has only dark values holds class ids, and one of them at most can be the foreground.
    if any(1 < _get_top_id(summary) < smoothing.NOISE_LEVEL for summary in summaries.values()):
        return None
    flat_counts = smoothing.count_flat_colours(summary.load_colours() for summary in inspected)
    return smoothing.find_binary_threshold(_collect_colours(inspected), flat_counts)


def _check_not_smoothed(summaries: Summaries) -> None:
    """Raise ValueError if most values of a set without a class table occur only at edges."""
    inspected = _select_inspected(summaries.values())
    colours = _collect_colours(inspected)
    if len(colours) >= smoothing.MIN_EDGE_VALUE_COUNT:
        flat_colours = smoothing.count_flat_colours(summary.load_colours() for summary in inspected)
        if len(colours) - len(flat_colours) >= max(smoothing.MIN_EDGE_VALUE_COUNT, 3 * len(flat_colours)):
            raise _create_smoothing_error(len(colours))


def _create_smoothing_error(colour_count: int) -> ValueError:
    return ValueError(
        f"they have {colour_count:,} colours, so they were smoothed; list the class colours in classes.csv"
    )


def _rank_values(summary: MaskSummary) -> dict[int, int]:
    """Number the values of a mask from 1, except that 0 stays 0."""
    return {value: min(rank, MAX_MASK_VALUE) if value else 0 for rank, value in enumerate(summary.values, 1)}


def _get_binary_classes(class_table: Sequence[ClassInfo]) -> tuple[ClassInfo, ClassInfo]:
    """Return the background and the foreground class. Of two classes in a table, the darker is the background."""
    background, foreground = ClassInfo(SEGMENT, BACKGROUND, 0), ClassInfo(SEGMENT, FOREGROUND, VOID_VALUE)
    if len(class_table) == 2:
        background, foreground = sorted(class_table, key=lambda info: (info.colour or 0, info.value))
    elif class_table and not is_background(class_table[0]):
        foreground = ClassInfo(SEGMENT, class_table[0].label, class_table[0].value or VOID_VALUE, class_table[0].colour)
    return background, foreground
