"""Assigns classes to the values of a set of masks.

A "class key" is whichever identifies a class in the set: the stored value or its colour.
"""

from collections.abc import Sequence

from siftlake.formats.annotations.mask_conversion import VOID_VALUE
from siftlake.formats.annotations.schema import BACKGROUND, FOREGROUND, VOID, ClassInfo
from siftlake.formats.codecs.masks.summary import GREY_STEP, MaskSummary
from siftlake.media.mask import MAX_MASK_VALUE
from siftlake.tasks import SEGMENT


def is_keyed_by_colour(summaries: list[MaskSummary], class_table: Sequence[ClassInfo]) -> bool:
    """Palette indices are class ids, unless they contradict the class table or each file has its own palette."""
    coloured = [summary for summary in summaries if summary.colours]
    used_pairs = {pair for summary in coloured for pair in zip(summary.values, summary.colours or (), strict=True)}
    if class_table:
        table_colours = {info.colour for info in class_table if info.colour}  # black can be any unused index
        table_pairs = {(info.value, info.colour) for info in class_table}
        return any(colour in table_colours and (value, colour) not in table_pairs for value, colour in used_pairs)
    if all(colour % GREY_STEP == 0 for _, colour in used_pairs):
        return False
    has_conflicting_palettes = len(dict(used_pairs)) < len(used_pairs)
    return has_conflicting_palettes or any(summary.is_rgb for summary in coloured)


def get_class_keys(summary: MaskSummary, by_colour: bool) -> list[int] | None:
    """Return the class key of each of `summary.values`, or None for a colour image in a set of index images."""
    if by_colour:
        return summary.get_colours()
    if not summary.is_rgb:
        return summary.values
    is_grey = all(colour % GREY_STEP == 0 for colour in summary.values)
    return [colour // GREY_STEP for colour in summary.values] if is_grey else None


def assign_classes(
    used_keys: list[int], class_table: Sequence[ClassInfo], by_colour: bool, summaries: list[MaskSummary]
) -> dict[int, ClassInfo]:
    """Return the class of each key that is in `class_table` or in `used_keys`."""
    if by_colour:
        return _assign_colour_classes(used_keys, class_table)
    palette = {
        value: colour
        for summary in summaries
        if summary.colours and not summary.is_rgb
        for value, colour in zip(summary.values, summary.colours, strict=True)
    }
    return _assign_index_classes(used_keys, class_table, palette)


def _assign_colour_classes(used_colours: list[int], class_table: Sequence[ClassInfo]) -> dict[int, ClassInfo]:
    """A colour that a class table lacks is void, except black, which is background."""
    classes = {info.colour: info for info in class_table if info.colour is not None}
    table_values = {info.value for info in class_table}
    unused_values = (value for value in range(MAX_MASK_VALUE) if value not in table_values and value != VOID_VALUE)
    for colour in used_colours:
        if colour in classes:
            continue
        if class_table and colour:
            classes[colour] = ClassInfo(SEGMENT, VOID, MAX_MASK_VALUE if VOID_VALUE in table_values else VOID_VALUE)
        else:
            label = f"#{colour:06x}" if colour else BACKGROUND
            classes[colour] = ClassInfo(SEGMENT, label, next(unused_values), colour)
    return classes


def _assign_index_classes(
    used_values: list[int], class_table: Sequence[ClassInfo], palette: dict[int, int]
) -> dict[int, ClassInfo]:
    """A value that a class table lacks is void, except 0, which is background."""
    classes = {info.value or 0: info for info in class_table}
    is_binary = set(used_values) <= {0, VOID_VALUE}
    for value in used_values:
        if value in classes:
            continue
        if not (class_table and value):
            label = _get_default_label(value, is_binary or bool(class_table))
            classes[value] = ClassInfo(SEGMENT, label, value, palette.get(value))
        elif is_binary and len(class_table) == 2 and class_table[1].value == 1:  # 255 stands for the second class
            classes[value] = ClassInfo(SEGMENT, class_table[1].label, value)
            del classes[1]
        else:
            classes[value] = ClassInfo(SEGMENT, VOID, value)
    return classes


def _get_default_label(value: int, has_background: bool) -> str:
    if has_background:
        return FOREGROUND if value else BACKGROUND
    return VOID if value == VOID_VALUE else str(value)
