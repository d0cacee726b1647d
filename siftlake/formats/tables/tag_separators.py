"""Recognises cells that hold several tags, and their separator. Names such as `hot dog` are not split."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import polars as pl

from siftlake.formats.tables.headers import TAG_HEADER

TAG_SEPARATORS = ("|", ";", ",", " ")
MAX_EXAMINED_CELLS = 20_000  # the most frequent distinct ones
MIN_MOBILE_WORD_FRACTION = 0.25  # of the words, that begin one cell and follow another word in another

type TagLists = Collection[tuple[str, ...]]


class SeparatorEvidence(NamedTuple):
    separator: str
    example: str  # a cell that is evidently several tags


def find_tag_separator(cells: pl.Series, header: str, known_classes: Collection[str]) -> SeparatorEvidence | None:
    """Return the separator if some of `cells` are evidently several classes. `header` is normalised."""
    distinct_cells = cells.drop_nulls().alias("cell").value_counts().sort("count", "cell", descending=[True, False])
    texts = distinct_cells["cell"].head(MAX_EXAMINED_CELLS).to_list()
    whole_names = {text.casefold() for text in (*texts, *known_classes)}
    for separator in TAG_SEPARATORS:
        tags_by_text = {
            text: tags
            for text in texts
            if text not in known_classes
            and len(tags := tuple(filter(None, map(str.strip, text.casefold().split(separator))))) > 1
        }
        if tags_by_text and (example := _find_example(tags_by_text, separator, header, whole_names)):
            return SeparatorEvidence(separator, example)
    return None


def _find_example(
    tags_by_text: dict[str, tuple[str, ...]], separator: str, header: str, whole_names: set[str]
) -> str | None:
    tag_lists = set(tags_by_text.values())
    if separator == " " and _are_free_combinations(tag_lists):
        return next(iter(tags_by_text))
    order_counts = Counter(tuple(sorted(tags)) for tags in tag_lists)
    tag_counts = Counter(tag for tags in tag_lists for tag in set(tags))
    is_plural = bool(re.search(r"(labels|classes|categories|tags|ids)$", header))

    def is_tag_list(tags: tuple[str, ...]) -> bool:
        if order_counts[tuple(sorted(tags))] > 1 or whole_names.issuperset(tags):
            return True
        if separator == " ":
            return header == TAG_HEADER and all(tag_counts[tag] > 1 or tag in whole_names for tag in tags)
        has_whole_name = not whole_names.isdisjoint(tags)
        if separator == "," and header != TAG_HEADER:
            return is_plural and (has_whole_name or all(tag_counts[tag] > 1 for tag in tags))
        return is_plural or has_whole_name or all(tag_counts[tag] > 1 for tag in tags)

    examples = [text for text, tags in tags_by_text.items() if is_tag_list(tags)]
    # A long list of classes has a few names such as `police car` beside `police` and `car`.
    is_frequent = separator != " " or 2 * len(examples) >= len(tags_by_text)
    return examples[0] if examples and is_frequent else None


def _are_free_combinations(word_lists: TagLists) -> bool:
    """Return whether there are more lists than words, without the fixed positions of names like `ace of spades`."""
    first_words = {words[0] for words in word_lists}
    later_words = {word for words in word_lists for word in words[1:]}
    word_count = len(first_words | later_words)
    return len(word_lists) > word_count and len(first_words & later_words) >= MIN_MOBILE_WORD_FRACTION * word_count
