"""Recognises a model's predictions in annotation files and label tables by their confidence scores."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from siftlake.formats.annotations.schema import ImageAnnotation, Shape
from siftlake.formats.tables.reader import normalise_header

# `score`, `conf`, `det_score`, `Prediction confidence (%)`; not `severity_score`.
SCORE_NAME = (
    r"(?:(?:pred|predicted|prediction|model|det|detection|box|bbox|mask|class|cls|label|max|top1?|stability)[ _-]?)?"
    r"(?:score|conf|confidence|prob|proba|probability)(?:[ _-]?score)?"
)
SCORE_FIELD = re.compile(rf'"{SCORE_NAME}":\s*"?\s*(-?[\d.,]*\d(?:e[-+]?\d+)?)', re.IGNORECASE)
PREDICTION_HEADER = re.compile(r"(pred|predicted|prediction|suggested|suggestion|model)(label|class|category)?")
MIN_IN_RANGE_FRACTION = 0.9  # of a confidence column's numbers; a row of totals may lie outside
MAX_RATING = 10  # an integer up to this may be a person's rating or a tool's placeholder


def is_score_name(name: str) -> bool:
    """Return whether a header or field called `name` contains a model's confidence."""
    return re.fullmatch(SCORE_NAME, normalise_header(name)) is not None


def parse_score(fields: str | None) -> float | None:
    """Return the numeric score in the JSON object `fields`, if it has one."""
    match = SCORE_FIELD.search(fields) if fields else None
    try:
        return float(match[1].replace(",", ".")) if match else None
    except ValueError:
        return None


def mark_predictions(items: Sequence[ImageAnnotation]) -> None:
    """Set `is_suggestion` on the items that are a model's output, and `has_scores` on all that may be.

    Items are classified per file, or per directory in formats with a file for each image.
    """
    groups = defaultdict[str, list[ImageAnnotation]](list)
    for item in items:
        if not item.is_verified and (item.shapes is not None or item.score is not None):
            groups[item.file.rpartition("/")[0] if item.is_sidecar else item.file].append(item)
    for group in groups.values():
        _mark_group(group)


def _mark_group(items: list[ImageAnnotation]) -> None:
    scored_items = list[tuple[ImageAnnotation, bool]]()  # each with whether all its objects have a score
    unscored_count = 0
    is_model_output = False
    for item in items:
        scores = [get_score(shape, item) for shape in item.shapes] if item.shapes else [item.score]
        if valid_scores := [score for score in scores if score is not None]:
            scored_items.append((item, len(valid_scores) == len(scores)))
            is_model_output = is_model_output or any(map(_is_confidence, valid_scores))
        else:
            unscored_count += bool(item.shapes)
    if not scored_items:
        return
    # An object without a score was drawn by a person, who has therefore edited that image.
    fully_scored_count = sum(is_fully_scored for _, is_fully_scored in scored_items)
    edited_count = unscored_count + len(scored_items) - fully_scored_count
    # In a mostly scored file, the empty images are those in which the model detected nothing.
    empty_items = [(item, fully_scored_count > edited_count) for item in items if item.shapes == []]
    for item, is_fully_scored in scored_items + empty_items:
        item.has_scores = True
        if is_fully_scored and item.source is None:  # a Parquet export records who accepted the objects
            item.is_suggestion = is_model_output
            item.source = "import"


def get_score(shape: Shape, item: ImageAnnotation) -> float | None:
    """Return the confidence of `shape`, or else that of its `item`, if either has one."""
    score = parse_score(shape.native)
    score = parse_score(shape.attributes) if score is None else score
    return item.score if score is None else score


def _is_confidence(score: float) -> bool:
    return math.isfinite(score) and (not score.is_integer() or score > MAX_RATING)


def find_scored_rows(header: list[str], cells: pl.DataFrame, label_index: int, label_headers: list[str]) -> pl.Series:
    """Return whether each row of a table has a confidence score for the label in the column `label_index`.

    Scores refer to a column such as `prediction` if there is one, else to one of `label_headers`, else to the labels.
    """
    names = list(map(normalise_header, header))
    scored_indices = [index for index, name in enumerate(names) if PREDICTION_HEADER.fullmatch(name)]
    scored_indices = scored_indices or [index for index, name in enumerate(names) if name in label_headers]
    is_scored = pl.repeat(False, len(cells), eager=True)
    if scored_indices and label_index not in scored_indices:
        return is_scored
    for index, name in enumerate(names):
        if index != label_index and is_score_name(name):
            is_scored |= _find_confidences(name, cells.to_series(index))
    return is_scored


def _find_confidences(name: str, cells: pl.Series) -> pl.Series:
    """Select the non-empty cells of a column of fractions or percentages, but not ratings or a `score` above 1."""
    values = cells.str.strip_chars_end(" %").str.replace(",", ".").cast(pl.Float64, strict=False)
    values = values.filter(values.is_finite())
    is_percentage = cells.str.ends_with("%").any() or (name != "score" and any(map(_is_confidence, values.unique())))
    in_range_count = values.is_between(0, 100 if is_percentage else 1).sum()
    return (cells != "") & (in_range_count > MIN_IN_RANGE_FRACTION * len(values))
