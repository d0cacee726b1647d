"""Reads each row's tags from delimited cells, from list cells or from several 0/1 columns."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import msgspec
import polars as pl

from siftlake.formats.annotations.schema import NO_TAGS
from siftlake.formats.annotations.tag_rules import TagRules
from siftlake.formats.tables.headers import TAG_HEADER
from siftlake.formats.tables.label_cells import (
    NUMBER_LIST_PATTERN,
    POSITIVE_CELLS,
    SERIALISED_OBJECT_PATTERN,
    check_name_lengths,
    create_cell_error,
    is_indicator_column,
)
from siftlake.formats.tables.sample_table import SampleTable
from siftlake.formats.tables.tag_separators import TAG_SEPARATORS, find_tag_separator
from siftlake.tasks import CLASSIFY, TAG

TAG_LIST = pl.List(pl.String)
QUOTED_NAME = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
QUOTED_LIST = re.compile(rf"[\[({{]\s*(?:(?:{QUOTED_NAME.pattern})\s*,?\s*)*[\])}}]")  # of Python or NumPy
UNQUOTED_LIST = re.compile(r"""\[([^\[\]{}'"]*)\]""")
NUMBER = re.compile(r"-?\d[\d.,\s]*")
MIN_COORDINATE_COUNT = 4


class TagCells(NamedTuple):
    tags: pl.Series  # a list for each row; null if the row says nothing
    separator: str | None = None  # at which cells were split
    columns: list[str] | None = None  # the tags that are 0/1 columns; the table says nothing about any other


class LabelStudioChoices(msgspec.Struct):
    choices: list[str]


def read_tags(
    table: SampleTable, indices: list[int], rules: TagRules, known_classes: Collection[str] = ()
) -> TagCells | None:
    """Return the tags in the columns at `indices`, or None if those hold one class per row."""
    if not indices or rules.task == CLASSIFY:
        return None
    is_indicator = len(indices) > 1 or (rules.task == TAG and _is_single_indicator(table, indices[0]))
    if is_indicator:
        cells = _read_indicator_columns(table, indices, rules)
    else:
        cells = _read_tag_column(table, indices[0], rules, known_classes)
    if cells and rules.blank_is_empty:
        return cells._replace(tags=cells.tags.fill_null([]))
    return cells


def is_list_column(cells: pl.Series) -> bool:
    """Return whether every cell that is not blank is a list in square brackets."""
    return cells.str.contains(r"(?s)^(\[.*\])?$").all()


def _is_single_indicator(table: SampleTable, index: int) -> bool:
    return (
        table.has_header
        and table.normalised_header[index] != TAG_HEADER
        and is_indicator_column(table.get_column(index))
    )


def _read_indicator_columns(table: SampleTable, indices: list[int], rules: TagRules) -> TagCells | None:
    """A row of zeros has no tags, and a row of blanks is unlabelled."""
    headers = [table.header[index] for index in indices]
    flags = table.cells.select(pl.nth(indices).str.to_lowercase().is_in(POSITIVE_CELLS))
    if not (flags.sum_horizontal() > 1).any() and not rules.are_tags(headers):
        return None
    names = [pl.when(flags[flag]).then(pl.lit(header)) for flag, header in zip(flags.columns, headers, strict=True)]
    is_filled = pl.any_horizontal(pl.nth(indices) != "")
    tags = table.cells.select(pl.when(is_filled).then(pl.concat_list(names).list.drop_nulls())).to_series()
    return TagCells(tags, columns=headers)


def _read_tag_column(
    table: SampleTable, index: int, rules: TagRules, known_classes: Collection[str]
) -> TagCells | None:
    cells, header = table.get_column(index), table.normalised_header[index]
    texts = cells.filter(cells != "").unique(maintain_order=True)
    list_texts = texts.filter(texts.str.contains(r"^[\[({]") & ~texts.is_in(list(known_classes)))
    tags_by_text = {text: tags for text in list_texts if (tags := _parse_list(text)) is not None}
    plain_cells = cells.filter((cells != "") & ~cells.is_in(list(tags_by_text)))
    has_lists = any(len(tags) > 1 for tags in tags_by_text.values())
    evidence = None if has_lists else find_tag_separator(plain_cells, header, known_classes)
    has_numbers = plain_cells.str.contains(NUMBER_LIST_PATTERN).any()
    is_long = header == "tag" and table.rows["name"].is_duplicated().any()
    is_declared = header == TAG_HEADER or NO_TAGS in tags_by_text or rules.task
    if not (has_lists or evidence or has_numbers or is_long or is_declared):
        words = plain_cells.unique().str.extract_all(r"[^|;,]+").explode(empty_as_null=False).str.strip_chars()
        if not rules.are_tags([*words, *(tag for tags in tags_by_text.values() for tag in tags)]):
            return None
    if (is_object := cells.str.contains(SERIALISED_OBJECT_PATTERN) & ~cells.is_in(list(tags_by_text))).any():
        raise create_cell_error(table, index, is_object, "is a structure, not a list of tags.")

    separator = rules.separator or (evidence and evidence.separator)
    if not (separator or has_lists):
        separator = _choose_separator(table, index, plain_cells, known_classes)
    known_names = {name.casefold() for name in known_classes}
    for text in plain_cells.unique():
        tags_by_text[text] = _split_cell(text, separator, known_names)
    _check_numbers(table, index, tags_by_text, rules)
    lists = pl.DataFrame(
        {"text": list(tags_by_text), "tags": list(tags_by_text.values())}, {"text": pl.String, "tags": TAG_LIST}
    )
    row_tags = cells.to_frame("text").join(lists, on="text", how="left", maintain_order="left")["tags"]
    check_name_lengths(table, row_tags.list.eval(pl.element().str.len_chars()).list.max())
    return TagCells(row_tags, separator)


def _parse_list(text: str) -> list[str] | None:
    """Return the names in a list as JSON, Python, NumPy or Label Studio's CSV writes it, or None for another text."""
    if text == NO_TAGS:
        return []
    with suppress(msgspec.MsgspecError):
        value = msgspec.json.decode(text, type=list[str | int] | LabelStudioChoices)
        return value.choices if isinstance(value, LabelStudioChoices) else list(map(str, value))
    if QUOTED_LIST.fullmatch(text):
        return [re.sub(r"\\(.)", r"\1", single or double) for single, double in QUOTED_NAME.findall(text)]
    if match := UNQUOTED_LIST.fullmatch(text):
        return _split_names(match[1], " " if NUMBER.fullmatch(match[1].strip()) and "," not in text else ",")
    return None


def _choose_separator(table: SampleTable, index: int, cells: pl.Series, known_classes: Collection[str]) -> str | None:
    """Return the separator of a column that holds tags. Raise SiftlakeError if spaces may or may not be one."""
    cells = cells.filter(~cells.is_in(list(known_classes)))
    separator = next((text for text in TAG_SEPARATORS if cells.str.contains(text, literal=True).any()), None)
    if separator != " " or cells.str.contains(NUMBER_LIST_PATTERN).any():
        return separator
    has_row_per_tag = table.rows["name"].is_duplicated().any()
    if table.normalised_header[index] != TAG_HEADER or has_row_per_tag or any(" " in name for name in known_classes):
        return None
    raise create_cell_error(
        table,
        index,
        table.get_column(index) == cells.filter(cells.str.contains(" "))[0],
        "may be one tag or several. Pass --separator ' ' to split at spaces, or --separator '|' to keep it whole.",
    )


def _split_cell(text: str, separator: str | None, known_names: set[str]) -> list[str]:
    """Split at `separator`, and at any other one that gives only `known_names`, as people mix them in one sheet."""
    if text.casefold() in known_names:
        return [text]
    if text.casefold() in ("none", NO_TAGS):
        return []
    tags = []
    for part in _split_names(text, separator) if separator else [text]:
        candidates = (_split_names(part, other) for other in TAG_SEPARATORS if known_names)
        known_splits = (names for names in candidates if known_names.issuperset(map(str.casefold, names)))
        tags += [part] if part.casefold() in known_names else next(known_splits, [part])
    return tags


def _split_names(text: str, separator: str) -> list[str]:
    return list(filter(None, map(str.strip, text.split(separator))))


def _check_numbers(table: SampleTable, index: int, tags_by_text: dict[str, list[str]], rules: TagRules) -> None:
    """Raise SiftlakeError if the cells are coordinates, scores or 0/1 vectors, rather than lists of tag ids."""
    number_lists = {
        text: [tag.strip() for tag in tags]
        for text, tags in tags_by_text.items()
        if tags and all(NUMBER.fullmatch(tag.strip()) for tag in tags)
    }
    if not any(len(numbers) > 1 for numbers in number_lists.values()):
        return
    are_integers = all(number.isdigit() for numbers in number_lists.values() for number in numbers)
    repeat_count = sum(len(set(numbers)) < len(numbers) for numbers in number_lists.values())
    may_be_coordinates = not rules.task and min(map(len, number_lists.values())) >= MIN_COORDINATE_COUNT
    if not are_integers or may_be_coordinates or 2 * repeat_count >= len(number_lists):
        raise create_cell_error(
            table,
            index,
            table.get_column(index) == max(number_lists, key=lambda text: len(number_lists[text])),
            "is a list of numbers, such as coordinates or a 0/1 vector. If they are ids of tags, pass --task tag; "
            "for a 0/1 vector, give each tag a column.",
        )
