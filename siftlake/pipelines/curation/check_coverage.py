"""Tracks which samples each audit check could not examine, so that a check that did not run never appears to pass."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import polars as pl

MAX_UNCHECKED_FRACTION = 0.5  # above it, a check that found nothing counts as not run


@dataclass(frozen=True)
class Coverage:
    """The samples that one check applies to. Several may have the same `kind`; a sample then counts once."""

    kind: str
    applicable_ids: pl.Series
    unchecked_ids: Mapping[str, pl.Series]  # reason -> a subset of `applicable_ids`


@dataclass(frozen=True)
class CoverageSummary:
    unchecked_counts: dict[str, int]  # by kind
    not_run: dict[str, str]  # kind -> reason
    notes: list[str]  # on the checks that ran only in part


def summarize_coverage(
    coverages: Iterable[Coverage], selected_ids: pl.Series, issue_counts: Mapping[str, int]
) -> CoverageSummary:
    """Count the unchecked samples among `selected_ids`. A check with a nonzero `issue_counts` entry counts as run."""

    def count_selected(id_series: Iterable[pl.Series]) -> int:
        return int(selected_ids.is_in(pl.concat([selected_ids.clear(), *id_series]).implode()).sum())

    coverages_by_kind = defaultdict(list)
    for coverage in coverages:
        coverages_by_kind[coverage.kind].append(coverage)
    unchecked_counts, not_run = {}, {}
    kinds_by_note = defaultdict(list)
    for kind, kind_coverages in coverages_by_kind.items():
        omissions = [entry for coverage in kind_coverages for entry in coverage.unchecked_ids.items()]
        unchecked_count = count_selected(ids for _, ids in omissions)
        if not unchecked_count:
            continue
        unchecked_counts[kind] = unchecked_count
        applicable_count = count_selected(coverage.applicable_ids for coverage in kind_coverages)
        reasons = "; ".join(f"{count:,} {reason}" for reason, ids in omissions if (count := count_selected([ids])))
        if unchecked_count > MAX_UNCHECKED_FRACTION * applicable_count and not issue_counts.get(kind):
            not_run[kind] = f"of {applicable_count:,} samples, {reasons}"
        else:
            kinds_by_note[f"{unchecked_count:,} of {applicable_count:,} samples: {reasons}"].append(kind)
    notes = [
        f"The {', '.join(kinds)} check{'s' * (len(kinds) > 1)} could not run on {note}."
        for note, kinds in kinds_by_note.items()
    ]
    return CoverageSummary(unchecked_counts, not_run, notes)
