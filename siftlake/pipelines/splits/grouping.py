"""Finds the samples that belong to one subject, lot or recording, from their videos and metadata columns."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import polars as pl

from siftlake.arrays import Ints
from siftlake.curation.group_columns import GroupColumnRule, match_group_column
from siftlake.errors import format_names
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.dataset_scope import encode_categories

NO_GROUPING = "none"  # the value of `by` that turns off column detection and frame blocks
MISSING_VALUES = (
    "", "-", "--", "?", "-1", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "none", "null", "unknown", "unk",
    "missing", "not available", "tbd",
)  # fmt: skip
MIN_AMBIGUOUS_VALUE_COUNT = 20  # distinct values from which a column such as `case` holds identifiers, even as words
MAX_MERGED_FRACTION = 0.5  # of the samples, in the largest group after a further column is added


@dataclass(frozen=True)
class Grouping:
    entities: pl.DataFrame  # `id` and `entity` of the samples that have a video or a value in a group column
    columns: list[str]
    skipped_columns: dict[str, str]  # identifier column -> the reason why it does not group
    is_disabled: bool

    def build_notes(self) -> list[str]:
        notes = [f"Column {name!r} does not group samples: {reason}." for name, reason in self.skipped_columns.items()]
        if self.columns:
            notes.insert(
                0,
                f"Samples that share a value of {format_names(self.columns)} stay in one split and one fold, also "
                "those that arrive later; `siftlake split --by none` turns that off.",
            )
        return notes


def load_grouping(snapshot: Snapshot) -> Grouping:
    """Group by the column that `split --by` named, or else by each identifier column that leaves several groups."""
    by = next(iter(snapshot.query_frame("SELECT by_column FROM _plan")["by_column"]), None)
    samples = snapshot.query_frame("SELECT id, video FROM _present ORDER BY id")
    entities = _encode_values(samples["video"])
    has_entity = samples["video"].is_not_null()
    columns, skipped_columns = list[str](), dict[str, str]()
    if by is None:
        candidates = _load_candidates(snapshot, samples)
    elif by == NO_GROUPING:
        candidates = []
    else:
        candidates = [([by], snapshot.query_frame("SELECT shared FROM _group_keys ORDER BY id")["shared"])]
    for names, values in candidates:
        merged = _merge_partitions(entities, _encode_values(values))
        largest_before, largest = int(np.bincount(entities).max()), int(np.bincount(merged).max())
        if by is None and _identifies_class(snapshot, samples.select("id", value=values)):
            skipped_columns |= dict.fromkeys(names, "its values are the classes")
        elif columns and largest > max(largest_before, MAX_MERGED_FRACTION * len(samples)):
            reason = f"together with {format_names(columns)}, it would put most samples in one group"
            skipped_columns |= dict.fromkeys(names, reason)
        else:
            entities = merged
            has_entity = has_entity | values.is_not_null()
            columns += names
    rows = samples.select("id", entity=pl.Series(entities)).filter(has_entity)
    return Grouping(rows, columns, skipped_columns, by == NO_GROUPING)


def _load_candidates(snapshot: Snapshot, samples: pl.DataFrame) -> list[tuple[list[str], pl.Series]]:
    """Return the spellings and values of each identifier column, by precedence and then the coarsest first."""
    names_by_key, rules = defaultdict[str, list[str]](list), dict[str, GroupColumnRule]()
    query = "SELECT DISTINCT unnest(json_keys(patch)) FROM _meta SEMI JOIN _present ON id = sample_id ORDER BY 1"
    for name in snapshot.query_frame(query).to_series():
        if rule := match_group_column(name):
            names_by_key[rule.key].append(name)
            rules[rule.key] = rule
    candidates = []
    for key, names in names_by_key.items():
        values, rule = load_group_values(snapshot, samples, names), rules[key]
        distinct = values.drop_nulls().unique()
        has_identifiers = len(distinct) >= MIN_AMBIGUOUS_VALUE_COUNT or distinct.str.contains(r"\d|^.$").all()
        has_repeats = len(distinct) < values.count()
        # A missing value is a group of its own, so one subject among unidentified samples still groups.
        value_count = len(distinct) + (values.null_count() > len(values) / 2)
        if has_repeats and value_count >= rule.min_value_count and (has_identifiers or not rule.is_ambiguous):
            candidates.append(((rule.precedence, len(distinct), key), names, values))
    return [(names, values) for _, names, values in sorted(candidates, key=lambda candidate: candidate[0])]


def load_group_values(snapshot: Snapshot, samples: pl.DataFrame, names: list[str]) -> pl.Series:
    """Return the first value of each of `samples` in the metadata columns `names`, or null for MISSING_VALUES.

    Spreadsheets turn `007` into `7` or `7.0`, so those are one value.
    """
    pointers = ["/" + name.replace("~", "~0").replace("/", "~1") for name in names]
    columns = ", ".join(f"json_extract_string(meta, ?::VARCHAR) AS value_{index}" for index in range(len(names)))
    rows = snapshot.query_frame(f"SELECT sample_id AS id, {columns} FROM _merged_meta", *pointers)
    text = pl.exclude("id").str.strip_chars().str.to_lowercase()
    value = pl.coalesce(pl.when(~text.is_in(MISSING_VALUES)).then(text)).str.replace(r"^0*(\d+)(\.0+)?$", "$1")
    return samples.join(rows.select("id", value=value), on="id", how="left", maintain_order="left")["value"]


def _identifies_class(snapshot: Snapshot, samples: pl.DataFrame) -> bool:
    """Return whether each class has one `value` in every label set, as when the task is to recognise the subject."""
    counts = snapshot.query_frame(
        """
        SELECT count(DISTINCT label) AS class_count, count(DISTINCT (label, value)) AS pair_count
        FROM _class_labels JOIN sample_values ON id = sample_id WHERE source <> 'model' GROUP BY label_set""",
        sample_values=samples.drop_nulls("value"),
    )
    covers_values = counts["class_count"] >= samples["value"].drop_nulls().n_unique()
    return len(counts) > 0 and (covers_values & (counts["class_count"] == counts["pair_count"])).all()


def _encode_values(values: pl.Series) -> Ints:
    """Return one code per distinct value, and a code of its own for each null."""
    return np.where(values.is_null(), len(values) + np.arange(len(values)), encode_categories(values.fill_null("")))


def _merge_partitions(first: Ints, second: Ints) -> Ints:
    """Return the finest partition of the rows that keeps together every set of `first` and of `second`."""
    from siftlake.curation.duplicates import SimilarityLinks

    no_links = SimilarityLinks(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))
    return no_links.add_group_links(first).add_group_links(second).find_components(len(first))
