"""Finds the column of a table that names the samples, and matches each row to a sample."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from siftlake.errors import SiftlakeError
from siftlake.formats.paths.directory_layout import find_directory_splits, is_structural_name
from siftlake.formats.paths.name_matcher import NameMatcher, split_path
from siftlake.formats.paths.name_variants import MEDIA_EXTENSION_PATTERN, normalise_paths
from siftlake.formats.tables.headers import DISPLAY_ONLY_HEADERS, SAMPLE_HEADER
from siftlake.formats.tables.reader import normalise_header

PROBE_CELL_COUNT = 20_000
MIN_PROBE_ROW_COUNT = 20
MAX_HINTED_CANDIDATES = 16  # a name that fits more samples than this stays ambiguous


@dataclass(frozen=True)
class NameColumn:
    """A column in which some cells could name samples."""

    index: int
    header: str
    names: pl.Series
    distinct_count: int  # of the probed names that could refer to a sample
    is_explicit: bool  # most of those names are sample ids or have an extension, unlike a row number

    @property
    def has_sample_header(self) -> bool:
        return bool(SAMPLE_HEADER.fullmatch(normalise_header(self.header)))

    def outranks(self, other: "NameColumn") -> bool:
        """Return whether this column is clearly the better key."""
        if self.is_explicit < other.is_explicit and not self.has_sample_header:
            return False
        if self.is_explicit and normalise_header(self.header) == "sampleid":
            return normalise_header(other.header) in DISPLAY_ONLY_HEADERS or not other._is_certain
        if self._is_certain or other._is_certain:
            return not other._is_certain
        if other.has_sample_header or (other.is_explicit and other.distinct_count * 2 > self.distinct_count):
            return False
        return (
            self.has_sample_header
            or self.is_explicit > other.is_explicit
            or self.distinct_count >= 2 * other.distinct_count
        )

    @property
    def _is_certain(self) -> bool:
        return self.is_explicit and self.has_sample_header


def find_name_columns(header: list[str], cells: pl.DataFrame, matcher: NameMatcher) -> list[NameColumn]:
    """Return the columns of `cells` that could name samples, judged first by evenly spaced rows."""
    step = max(1, len(cells) // max(MIN_PROBE_ROW_COUNT, PROBE_CELL_COUNT // max(1, cells.width)))
    probe = cells.gather_every(step)
    matchable_names = matcher.filter_matchable(pl.concat([column.unique() for column in probe])).implode()
    name_groups = [column.filter(column.is_in(matchable_names)).unique() for column in probe]
    is_explicit = pl.first().str.contains(MEDIA_EXTENSION_PATTERN) | pl.first().is_in(matcher.ids.implode())
    columns = []
    for index, names in enumerate(name_groups):
        if names.is_empty() and step > 1 and _may_name_samples(header[index], probe[:, index]):
            names = matcher.filter_matchable(cells[:, index])
        if len(names):
            explicit_count = names.to_frame().select(is_explicit.sum()).item()
            columns.append(
                NameColumn(index, header[index], cells[:, index], len(names), 2 * explicit_count > len(names))
            )
    return columns


def _may_name_samples(header: str, probed_cells: pl.Series) -> bool:
    name = normalise_header(header)
    is_key = SAMPLE_HEADER.fullmatch(name) or name in ("id", "name", "column1")
    return bool(is_key) or probed_cells.str.contains(MEDIA_EXTENSION_PATTERN).any()


def select_name_column(
    columns: list[NameColumn],
    match_rows: Callable[[pl.Series], pl.DataFrame],
    file_name: str,
    video_ids: Collection[str] = (),
) -> tuple[NameColumn, pl.DataFrame]:
    """Return the column that names the samples, and the result of `match_rows` for it.

    Raise SiftlakeError if two equally likely columns name different samples in any row.
    """
    rivals = [
        column for column in columns if not any(other.outranks(column) for other in columns if other is not column)
    ]
    results = [(column, match_rows(column.names)) for column in rivals or columns]
    is_video = pl.col("sample_id").is_in(list(video_ids))
    results = [result for result in results if not result[1].select(is_video.any()).item()] or results
    best_column, best_matches = max(results, key=lambda result: result[1]["sample_id"].count())
    for column, matches in results:
        if len(indices := (matches["sample_id"] != best_matches["sample_id"]).arg_true()):
            raise SiftlakeError(
                f"In {file_name}, the columns {best_column.header!r} and {column.header!r} name different samples, "
                f"such as {best_column.names[indices[0]]!r} and {column.names[indices[0]]!r}. "
                "Call the right one `file`, and rename or remove the other."
            )
    return best_column, best_matches


@dataclass(frozen=True)
class RowMatcher:
    """Matches the rows of one table, using its location and its other columns to resolve repeated names."""

    matcher: NameMatcher
    locations: Sequence[str] = ()  # the table's absolute path or URL, and that of any local copy
    directory_hints: pl.Series | None = None  # each row's split or directory

    def match_rows(self, names: pl.Series) -> pl.DataFrame:
        """Return the `match_count` of each of `names`, and its `sample_id` if that is 1."""
        hints = pl.lit("") if self.directory_hints is None else self.directory_hints
        rows = pl.DataFrame({"name": names}).with_columns(hint=hints)
        pairs = self._find_pairs(names).with_columns(match_count=pl.len().over("name"))
        matches = rows.join(pairs.unique("name"), on="name", how="left", maintain_order="left")
        hinted_pairs = pairs.filter(pl.col("match_count").is_between(2, MAX_HINTED_CANDIDATES))
        if len(hinted_pairs):
            resolved = self._apply_hints(rows.unique().join(hinted_pairs, on="name"))
            matches = matches.update(resolved, on=["name", "hint"], maintain_order="left")
        sample_id = pl.when(match_count=1).then(pl.lit(self.matcher.ids).gather(pl.col("row")))
        return matches.select(pl.col("match_count").fill_null(0), sample_id=sample_id)

    def _find_pairs(self, names: pl.Series) -> pl.DataFrame:
        """A table in a directory of samples describes that directory, so `train/metadata.csv` never labels `test/`."""
        pairs = self.matcher.find_pairs(names)
        directories = normalise_paths(pl.Series(self.locations, dtype=pl.String)).str.replace(r"[^/]*$", "")
        directory = next((name for name in directories if self.matcher.locations.str.starts_with(name).any()), None)
        if directory is None:
            return pairs
        is_inside = self.matcher.locations.str.starts_with(directory)
        names = names.unique()
        samples = pl.DataFrame({"location": self.matcher.locations}).with_row_index("row")
        relative_names = pl.DataFrame({"name": names, "location": directory + normalise_paths(names)})
        relative_pairs = relative_names.join(samples, on="location").select("row", "name")
        pairs = pl.concat([relative_pairs, pairs.join(relative_pairs, on="name", how="anti")])
        pairs = pairs.with_columns(is_inside=is_inside.gather(pairs["row"]))
        has_directory = pl.col("name").str.contains(r"[/\\]")
        is_id = pl.col("name") == pl.lit(self.matcher.ids).gather(pl.col("row"))
        if 2 * pairs.filter("is_inside")["name"].n_unique() >= pairs["name"].n_unique():
            pairs = pairs.filter(
                pl.col("is_inside") | is_id | (has_directory & ~pl.col("is_inside").any().over("name"))
            )
        return pairs.drop("is_inside")

    def _apply_hints(self, pairs: pl.DataFrame) -> pl.DataFrame:
        """Return each `name` and `hint` with the `row` of its only candidate whose directories agree with the hint."""
        directories = self.matcher.locations.gather(pairs["row"]).str.replace(r"/?[^/]*$", "")
        depths = self.matcher.paths.gather(pairs["row"]).str.count_matches("/", literal=True)
        pairs = pairs.with_columns(directory=directories, depth=depths)
        cases = pairs.select("hint", "directory", "depth").unique()
        *table_parts, table_name = split_path(self.locations[0]) if self.locations else [""]
        table_splits = find_directory_splits([table_name.rpartition(".")[0]]) or find_directory_splits(
            filter(is_structural_name, table_parts[-1:])
        )
        agreements = [
            _agrees_with_hint(split_path(directory)[-max(1, depth) :], hint, table_splits)
            for hint, directory, depth in cases.iter_rows()
        ]
        pairs = pairs.join(cases.filter(agreements), on=cases.columns, how="semi")
        return pairs.filter(pl.len().over("name", "hint") == 1).select(
            "name", "hint", "row", match_count=pl.len().clip(1, 1)
        )


def _agrees_with_hint(directory_parts: list[str], hint: str, table_splits: set[str]) -> bool:
    """A row's own `hint` takes precedence over the split in the table's name."""
    hint_parts = {part.casefold() for part in split_path(hint)}
    if hint_parts and hint_parts <= {part.casefold() for part in directory_parts}:
        return True
    splits = find_directory_splits(hint_parts) or table_splits
    return not splits.isdisjoint(find_directory_splits(directory_parts))


def select_name_list(name_lists: Mapping[str, list[str]], matcher: NameMatcher, file_name: str) -> list[str]:
    """Return the one of `name_lists`, by header, that names the samples, or the first if none does."""
    cells = pl.DataFrame(dict(name_lists), dict.fromkeys(name_lists, pl.String))
    columns = find_name_columns(cells.columns, cells, matcher)
    header = select_name_column(columns, RowMatcher(matcher).match_rows, file_name)[0].header if columns else None
    return name_lists[cells.columns[0] if header is None else header]
