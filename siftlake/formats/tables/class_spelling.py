"""Decides which spellings of a class name are one class (`Cat`, `cat`) and which are distinct (`mW`, `MW`)."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from unicodedata import decomposition, normalize

import polars as pl

SHORT_WORDS = {"ok", "ng", "no"}  # any other run of one or two letters is a symbol, in which case is significant
MIN_WORD_LENGTH = 3
MAX_SYMBOL_LENGTH = 4  # of a symbol in mixed case, such as `mAh`
MAX_WORD_TYPO_RATE = 0.05
MAX_SYMBOL_TYPO_RATE = 0.02
LETTER_RUNS = re.compile(r"[^\W\d_]+")

type UseCounts = Counter[str | None]  # annotator or parent directory -> number of labels


@dataclass(frozen=True)
class SpellingMerge:
    """A spelling that was imported as another class name."""

    spelling: str  # as written in the input
    label: str  # the class that it was merged into
    label_count: int  # number of labels with that spelling


@dataclass(frozen=True)
class SpellingReport:
    """How an import resolved similar class names."""

    merged: list[SpellingMerge] = field(default_factory=list)  # the spellings that were replaced
    distinct: list[list[str]] = field(default_factory=list)  # groups of classes that differ only in case or notation

    def __add__(self, other: "SpellingReport") -> "SpellingReport":
        return SpellingReport(self.merged + other.merged, self.distinct + other.distinct)


def normalise_whitespace(text: pl.Expr) -> pl.Expr:
    """Strip and collapse whitespace, apply NFC, and remove zero-width characters."""
    visible = text.str.normalize("NFC").str.replace_all("[\u200b\ufeff]", "")
    return visible.str.replace_all(r"\s+", " ").str.strip_chars()


def resolve_spellings(
    labels: pl.Series,
    scopes: pl.Series,
    known_classes: Mapping[str, str],
    *,
    declared: Collection[tuple[str | None, str]] = (),
) -> tuple[pl.Series, SpellingReport]:
    """Return the class name for each of `labels`, and a report of the merges.

    `scopes` has each label's annotator or parent directory. `known_classes` maps the stored class names, which are
    never merged, to their names after the class map. `declared` has (scope, name) pairs from a class list; two names
    that one scope declares are never merged either.
    """
    spelling_column = normalise_whitespace(pl.col("label")).alias("spelling")
    label_counts = pl.DataFrame({"label": labels, "scope": scopes}).drop_nulls("label").group_by("label", "scope").len()
    label_counts = label_counts.with_columns(spelling_column)
    use_counts = defaultdict[str, UseCounts](Counter)
    for scope, spelling, count in label_counts.select("scope", "spelling", "len").iter_rows():
        use_counts[spelling][scope] += count
    declarations = pl.DataFrame(list(declared), {"scope": pl.String, "label": pl.String}, orient="row")
    declaring_scopes = defaultdict[str, set[str | None]](set)
    for scope, spelling in declarations.select("scope", spelling_column).iter_rows():
        declaring_scopes[spelling].add(scope)
    variant_groups = defaultdict[str, list[str]](list)
    for spelling in sorted({*known_classes, *use_counts, *declaring_scopes}, reverse=True):  # lower case wins a tie
        variant_groups[_fold_spelling(spelling)].append(spelling)

    classes_by_spelling = dict[str, str]()
    distinct_groups = []
    for spellings in variant_groups.values():
        if len(spellings) > 1 and any(spelling in use_counts for spelling in spellings):
            assignments = _assign_classes(spellings, use_counts, declaring_scopes, known_classes)
            classes_by_spelling |= assignments
            class_names = sorted({known_classes.get(name, name) for name in assignments.values()})
            if len({known_classes.get(name, name) for name in class_names}) > 1:
                distinct_groups.append(class_names)
    totals = label_counts.group_by("label", "spelling").agg(pl.col("len").sum()).sort("label")
    totals = totals.with_columns(target=pl.col("spelling").replace(classes_by_spelling))
    merges = totals.filter(pl.col("label") != pl.col("target")).select("label", "target", "len")
    report = SpellingReport([SpellingMerge(*row) for row in merges.iter_rows()], sorted(distinct_groups))
    return labels.replace(merges["label"], merges["target"]), report


def _fold_spelling(spelling: str) -> str:
    return " ".join(normalize("NFKC", spelling).lower().split())


def _assign_classes(
    spellings: list[str],
    use_counts: Mapping[str, UseCounts],
    declaring_scopes: Mapping[str, set[str | None]],
    known_classes: Mapping[str, str],
) -> dict[str, str]:
    """Map each of `spellings`, which fold to one string, to its class. One that fits several classes is not merged."""
    uses = {spelling: use_counts.get(spelling, Counter()) for spelling in spellings}
    declaration_counts = Counter(scope for spelling in spellings for scope in declaring_scopes.get(spelling, ()))
    fixed_names = {
        name
        for name in spellings
        if name in known_classes or any(declaration_counts[scope] > 1 for scope in declaring_scopes.get(name, ()))
    }
    spellings_by_class = {name: [name] for name in fixed_names if name in known_classes or uses[name]}
    mergeable_spellings = [spelling for spelling in spellings if uses[spelling] and spelling not in fixed_names]
    for spelling in sorted(mergeable_spellings, key=lambda name: -uses[name].total()):
        candidates = [
            name
            for name, members in sorted(spellings_by_class.items())
            if _is_variant(spelling, name, uses)
            and not any(_are_both_consistent(uses[spelling], uses[member]) for member in members)
        ]
        is_unambiguous = len({known_classes.get(name, name) for name in candidates}) == 1
        spellings_by_class.setdefault(candidates[0] if is_unambiguous else spelling, []).append(spelling)
    return {spelling: name for name, members in spellings_by_class.items() for spelling in members}


def _is_variant(spelling: str, name: str, uses: Mapping[str, UseCounts]) -> bool:
    """A symbol is a variant of `name` only as a rare typo in an input that uses `name` itself."""
    if not _differ_as_symbols(spelling, name):
        return True
    count, name_count = uses[spelling].total(), uses[name].total()
    return count <= MAX_SYMBOL_TYPO_RATE * name_count or (count == 1 and name_count >= 3)


def _are_both_consistent(first: UseCounts, second: UseCounts) -> bool:
    """Return whether one scope uses both spellings, and the rarer too often for a typo."""
    count_pairs = (sorted((first[scope], second[scope])) for scope in first.keys() & second.keys())
    return any(low > max(math.sqrt(high), MAX_WORD_TYPO_RATE * high) for low, high in count_pairs)


def _differ_as_symbols(first: str, second: str) -> bool:
    """Return True for `A` and `a`, `mW` and `MW`, or `m2` and `m²`; False if a word's capitalisation differs."""
    if _get_script_characters(first) != _get_script_characters(second):
        return True
    runs = zip(*(LETTER_RUNS.findall(normalize("NFKC", text)) for text in (first, second)), strict=False)
    differing = [pair for pair in runs if pair[0] != pair[1]]
    return bool(differing) and not any(all(map(_is_word, pair)) for pair in differing)


def _get_script_characters(text: str) -> list[str]:
    """Return the superscripts, subscripts and other styled forms that NFKC would replace, except full-width forms."""
    styled_tags = ("<super>", "<sub>", "<font>", "<circle>")
    return [character for character in text if decomposition(character).startswith(styled_tags)]


def _is_word(letters: str) -> bool:
    if len(letters) < MIN_WORD_LENGTH:
        return letters.lower() in SHORT_WORDS
    return len(letters) > MAX_SYMBOL_LENGTH or letters.islower() or letters.isupper() or letters.istitle()
