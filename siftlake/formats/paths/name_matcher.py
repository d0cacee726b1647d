"""Matches the names in a user's file to samples. An ambiguous name matches several samples; none is preferred."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import polars as pl

from siftlake.formats.paths.directory_layout import find_directory_splits, is_structural_name
from siftlake.formats.paths.name_variants import (
    MEDIA_EXTENSION_PATTERN,
    UPLOAD_DIRECTORY,
    extract_url_paths,
    normalise_paths,
    remove_extensions,
    remove_upload_affixes,
    simplify_file_names,
    simplify_text,
)

SAMPLE_ID_PATTERN = r"(s[0-9a-f]{19})(?:\.\w+)?$"  # also at the end of a file name, as in exports
MAX_FOREIGN_CANDIDATES = 64  # a name under a foreign root that fits more samples than this matches none
ABSOLUTE_PATH = re.compile(r"/|\.\./|[A-Za-z]:|~|\w+:/")
# The index of a distinct name, the row of a sample, the directories removed from the name to match, and a tier below.
PAIR_SCHEMA = {"name_index": pl.UInt32, "row": pl.UInt32, "root": pl.String, "depth": pl.Int32, "tier": pl.Int32}
EXACT_TIER, ALTERED_TIER, OTHER_EXTENSION_TIER = range(3)

type KeyFunction = Callable[[pl.Series], pl.Series]


def _keep_text(texts: pl.Series) -> pl.Series:
    return texts


def _fold_case(texts: pl.Series) -> pl.Series:
    return texts.str.to_lowercase()


def _simplify_upload_names(file_names: pl.Series) -> pl.Series:
    return simplify_file_names(remove_upload_affixes(file_names))


def _remove_media_extensions(keys: pl.Series) -> pl.Series:
    return keys.str.replace(MEDIA_EXTENSION_PATTERN, "")


class _Comparison(NamedTuple):
    """Chains of key functions for the file names of samples and for those to look up."""

    sample_key: tuple[KeyFunction, ...]
    name_key: tuple[KeyFunction, ...]
    directory_key: KeyFunction
    tier: int


# An upload affix is removed on one side only, because two different affixes are two different uploads.
_ALTERED_KEYS = (
    (simplify_file_names, simplify_file_names),
    (simplify_file_names, _simplify_upload_names),
    (_simplify_upload_names, simplify_file_names),
)
# From strict to loose.
_EXACT_COMPARISONS = (
    _Comparison((), (), _keep_text, EXACT_TIER),
    _Comparison((_fold_case,), (_fold_case,), _fold_case, EXACT_TIER),
    _Comparison((_fold_case, remove_extensions), (_fold_case,), _fold_case, EXACT_TIER),
)
_ALTERED_COMPARISONS = (
    *(_Comparison((sample_key,), (name_key,), simplify_text, ALTERED_TIER) for sample_key, name_key in _ALTERED_KEYS),
    *(
        _Comparison((sample_key, _remove_media_extensions), (name_key,), simplify_text, ALTERED_TIER)
        for sample_key, name_key in _ALTERED_KEYS
    ),
)
_OTHER_EXTENSION_COMPARISONS = tuple(
    _Comparison(
        (sample_key, _remove_media_extensions),
        (name_key, _remove_media_extensions),
        simplify_text,
        OTHER_EXTENSION_TIER,
    )
    for sample_key, name_key in _ALTERED_KEYS
)


class _PathTable:
    """Normalised paths, split into directories and file names, with cached comparison keys."""

    def __init__(self, paths: pl.Series) -> None:
        directories = paths.str.replace(r"/?[^/]*$", "")
        self.directories = directories.unique(maintain_order=True)
        self.directory_indices = directories.replace_strict(
            self.directories, pl.int_range(len(self.directories), eager=True), return_dtype=pl.UInt32
        )
        self.directory_parts = self.directories.str.split("/").list.filter(pl.element() != "")
        self._file_keys: dict[tuple[KeyFunction, ...], pl.Series] = {(): paths.str.replace(r"(?s)^.*/", "")}

    def get_file_keys(self, chain: tuple[KeyFunction, ...]) -> pl.Series:
        if chain not in self._file_keys:
            self._file_keys[chain] = chain[-1](self.get_file_keys(chain[:-1]))
        return self._file_keys[chain]

    def compute_directory_suffixes(self, depth: int) -> pl.Series:
        """Return the last `depth` components of each of `directories`, or null if it has fewer."""
        suffixes = self.directory_parts.list.tail(depth).list.join("/")
        return suffixes.set(self.directory_parts.list.len() < depth, None)

    def compute_roots(self, depth: int) -> pl.Series:
        """Return each of `directories` without its last `depth` components."""
        return self.directories.str.replace(rf"(?:(?:^|/)[^/]+){{{depth}}}$", "") if depth else self.directories


class NameMatcher:
    """Looks up a name as a sample's id, as a suffix of its absolute path, or as such a suffix under a foreign root.

    The match with the most directories wins, and then the one with the strictest comparison of file names.
    """

    def __init__(self, samples: pl.DataFrame) -> None:
        """`samples` has the columns `id`, `path` (relative to its source) and `origin` (absolute)."""
        self.ids = samples["id"].cast(pl.String)
        self.paths = samples["path"].cast(pl.String)
        self._origins = samples["origin"].cast(pl.String)

    def match(self, names: Sequence[str]) -> list[list[str]]:
        """Return, for each of `names`, the ids of the samples that it could refer to."""
        if not names:
            return []
        pairs = self.find_pairs(pl.Series(names, dtype=pl.String)).sort("row")
        ids_by_name = dict(pairs.with_columns(id=self.ids.gather(pairs["row"])).group_by("name").agg("id").iter_rows())
        return [ids_by_name.get(name, []) for name in names]

    def find_pairs(self, names: pl.Series) -> pl.DataFrame:
        """Return each distinct `name` of one file's `names` with the `row` of each sample that it could refer to.

        An altered name does not match a sample that another name matches exactly. A name matches a sample with
        another extension only if no name matches with its own.
        """
        names = names.unique()
        pairs = self._find_candidates(names, [_EXACT_COMPARISONS + _ALTERED_COMPARISONS, _OTHER_EXTENSION_COMPARISONS])
        exact_rows = pairs.filter(tier=EXACT_TIER, root="")["row"]
        pairs = pairs.filter((pl.col("tier") == EXACT_TIER) | ~pl.col("row").is_in(exact_rows.implode()))
        pairs = self._drop_inconsistent_roots(pairs)
        return pairs.select("row", name=pl.lit(names).gather(pl.col("name_index")))

    def filter_matchable(self, names: pl.Series) -> pl.Series:
        """Return the distinct `names` that could refer to a sample.

        If any is exactly a sample's file name, those without an extension are not tried as altered names.
        """
        names = names.unique()
        matches = names.gather(self._find_candidates(names, [_EXACT_COMPARISONS])["name_index"].unique())
        other_names = names.filter(~names.is_in(matches.implode()))
        if matches.str.contains(MEDIA_EXTENSION_PATTERN).any():
            other_names = other_names.filter(other_names.str.contains(MEDIA_EXTENSION_PATTERN))
        if other_names.is_empty():
            return matches
        pairs = self._find_candidates(other_names, [_ALTERED_COMPARISONS + _OTHER_EXTENSION_COMPARISONS])
        return pl.concat([matches, other_names.gather(pairs["name_index"].unique())])

    @cached_property
    def locations(self) -> pl.Series:
        """Each sample's normalised origin, or its path if the origin does not end in that."""
        paths, origins = normalise_paths(self.paths), normalise_paths(self._origins)
        return origins.zip_with(origins.str.ends_with("/" + pl.lit(paths)), paths)

    @cached_property
    def _samples(self) -> _PathTable:
        return _PathTable(self.locations)

    @cached_property
    def _path_depths(self) -> pl.Series:
        return self.paths.str.count_matches("/", literal=True).cast(pl.Int32)

    def _find_candidates(self, names: pl.Series, stages: Sequence[Sequence[_Comparison]]) -> pl.DataFrame:
        """Return the pairs, with PAIR_SCHEMA, for the distinct `names`. Later `stages` apply only if none matches."""
        pending = pl.DataFrame({"name": names}).with_row_index("name_index").filter(pl.col("name") != "")
        pair_groups = [pl.DataFrame(schema=PAIR_SCHEMA)]
        for sample_keys, name_key in (
            (self.ids, pl.coalesce(pl.col("name").str.extract(SAMPLE_ID_PATTERN), "name")),
            (self._origins, pl.col("name")),
            (self.paths, pl.col("name")),
        ):
            samples = pl.DataFrame({"key": sample_keys}).with_row_index("row")
            pairs = pending.select("name_index", key=name_key).join(samples, on="key")
            pair_groups.append(pairs.select("name_index", "row", root=pl.lit(""), depth=0, tier=EXACT_TIER))
            pending = pending.join(pairs, on="name_index", how="anti")
        for comparisons in stages:
            if pending.is_empty() or self.ids.is_empty():
                break
            pair_groups.append(self._match_suffixes(pending, comparisons))
            if any(map(len, pair_groups)):
                break
        return pl.concat(pair_groups, how="vertical_relaxed")

    def _match_suffixes(self, names: pl.DataFrame, comparisons: Sequence[_Comparison]) -> pl.DataFrame:
        """Match `names`, with the columns `name_index` and `name`, by ever fewer of their trailing directories."""
        table = _PathTable(normalise_paths(extract_url_paths(names["name"])))
        samples = self._samples
        is_pending = pl.repeat(True, len(names), eager=True)
        pair_groups = [pl.DataFrame(schema=PAIR_SCHEMA)]
        max_depth = min(paths.directory_parts.list.len().sort()[-1] for paths in (table, samples))
        for depth in range(max_depth, -1, -1):
            name_suffixes, sample_suffixes = (paths.compute_directory_suffixes(depth) for paths in (table, samples))
            directory_keys = {
                function: (function(name_suffixes), function(sample_suffixes))
                for function in {comparison.directory_key for comparison in comparisons}
            }
            for comparison in comparisons:
                name_keys, sample_keys = directory_keys[comparison.directory_key]
                has_directory = name_keys.is_in(sample_keys.implode()).fill_null(False).gather(table.directory_indices)
                if not (is_eligible := is_pending & has_directory).any():
                    continue
                file_keys = table.get_file_keys(comparison.name_key)
                if (
                    not samples.get_file_keys(comparison.sample_key)
                    .is_in(file_keys.filter(is_eligible).implode())
                    .any()
                ):
                    continue
                name_columns = {
                    "name_index": names["name_index"],
                    "directory": name_keys.gather(table.directory_indices),
                    "file": file_keys,
                    "root": table.compute_roots(depth).gather(table.directory_indices),
                }
                pairs = self._join_samples(
                    pl.DataFrame(name_columns).filter(is_eligible), sample_keys, comparison, depth
                )
                pair_groups.append(pairs)
                is_pending &= ~names["name_index"].is_in(pairs["name_index"].implode())
        return pl.concat(pair_groups, how="vertical_relaxed")

    def _join_samples(
        self, names: pl.DataFrame, directory_keys: pl.Series, comparison: _Comparison, depth: int
    ) -> pl.DataFrame:
        """Return the pairs with equal `directory` and `file` keys. A sample's whole path is preferred to a suffix."""
        sample_columns = {
            "directory": directory_keys.gather(self._samples.directory_indices),
            "file": self._samples.get_file_keys(comparison.sample_key),
            "is_whole_path": self._path_depths == depth,
        }
        keys = ["directory", "file"]
        samples = pl.DataFrame(sample_columns).with_row_index("row").join(names, on=keys, how="semi")
        whole_paths = samples.filter("is_whole_path")
        samples = pl.concat([whole_paths, samples.join(whole_paths, on=keys, how="anti")])
        is_rare = pl.len().over(keys) <= MAX_FOREIGN_CANDIDATES
        pairs = pl.concat(
            [
                names.filter(root="").join(samples, on=keys),
                names.filter(pl.col("root") != "").join(samples.filter(is_rare), on=keys),
            ]
        )
        return pairs.select("name_index", "row", "root", depth=depth, tier=comparison.tier)

    def _drop_inconsistent_roots(self, pairs: pl.DataFrame) -> pl.DataFrame:
        """Keep a foreign root, as in `C:/scans/a.jpg` for `a.jpg`, only if nothing shows that it is another directory.

        It is another directory if other names match without a root, if two roots match one sample, or if it
        contradicts the sample's own directories. The upload directory of a labelling tool is always accepted.
        """
        foreign_pairs = pairs.filter(pl.col("root") != "")
        if foreign_pairs.is_empty():
            return pairs
        rows = foreign_pairs["row"]
        foreign_pairs = foreign_pairs.with_columns(
            directory=self._samples.directories.gather(self._samples.directory_indices.gather(rows)),
            path_depth=self._path_depths.gather(rows),
        )
        keys = ["root", "directory", "depth", "path_depth"]
        cases = foreign_pairs.select(keys).unique()
        local_names = set(self._samples.directory_parts.explode().drop_nulls().str.to_lowercase())
        cases = cases.with_columns(
            is_upload=pl.col("root").str.contains(UPLOAD_DIRECTORY.pattern),
            is_compatible=pl.Series([_is_compatible_root(local_names, *case) for case in cases.iter_rows()]),
        )
        foreign_pairs = foreign_pairs.join(cases, on=keys).filter(pl.col("is_upload") | pl.col("is_compatible"))
        colliding_roots = foreign_pairs.filter(pl.col("root").n_unique().over("row") > 1)["root"]
        native_pairs = pairs.filter(root="")
        is_consistent = ~pl.col("root").is_in(colliding_roots.implode()) & native_pairs.is_empty()
        # The root matches the source directory by name, although the directories above it differ.
        ends_in_source = pl.col("depth") > pl.col("path_depth")
        accepted_pairs = foreign_pairs.filter(pl.col("is_upload") | ends_in_source | is_consistent)
        return pl.concat([native_pairs, accepted_pairs.select(pairs.columns)])


def _is_compatible_root(local_names: set[str], root: str, directory: str, depth: int, path_depth: int) -> bool:
    """Return whether the foreign `root` can stand for the sample's `directory` without its last `depth` components.

    `path_depth` of the directory's components lie within its source. `local_names` are the names of all directories.
    """
    parts = split_path(directory)
    local_parts = parts[: len(parts) - depth]
    unmatched_parts = local_parts[max(0, len(parts) - path_depth) :]
    root_parts = split_path(root)
    root_splits, local_splits = (
        find_directory_splits(takewhile(is_structural_name, reversed(names))) for names in (root_parts, local_parts)
    )
    local_splits = find_directory_splits(unmatched_parts) or local_splits
    if root_splits and local_splits and root_splits.isdisjoint(local_splits):
        return False
    local_name = next((part.lower() for part in reversed(unmatched_parts) if not is_structural_name(part)), None)
    root_name = next((part.lower() for part in reversed(root_parts) if not is_structural_name(part)), None)
    if local_name is None or root_name in (None, local_name):
        return True
    is_sibling = root_name in local_names or re.sub(r"\d+", "", str(root_name)) == re.sub(r"\d+", "", local_name)
    return bool(ABSOLUTE_PATH.match(root)) and not is_sibling


def split_path(path: str) -> list[str]:
    """Return the NFC-normalised components of a path with either kind of slash."""
    return [part for part in unicodedata.normalize("NFC", path).replace("\\", "/").split("/") if part not in ("", ".")]
