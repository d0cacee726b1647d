"""Assigns samples to groups, and groups to stratified train, val and test splits that stay stable as data arrives."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from heapq import heappop, heappush
from itertools import chain, compress, islice, product

import numpy as np

from siftlake.arrays import Floats, Ints, Mask
from siftlake.curation.duplicates import SimilarityLinks

EXCLUDED_SPLIT = "excluded"  # for a new sample that duplicates samples in two splits
MAX_RELATED_GROUP_SIZE = 64
TOLERANCE = 1e-12
_ALL_STRATA = object()

type Group = list[int]  # its rows


def get_related_group_limit(sample_count: int) -> int:
    """Return the largest group that similar images, as opposed to duplicates, may form among `sample_count`."""
    return min(MAX_RELATED_GROUP_SIZE, max(8, sample_count // 100))


def form_groups(links: SimilarityLinks, row_count: int) -> Ints:
    """Return a group id for each of `row_count` rows.

    Duplicates always share a group. Related rows are merged, the closest first, only while the group stays small:
    otherwise a data set of uniformly similar images would become one group, and could not be split.
    """
    components = links.get_duplicates().find_components(row_count)
    parents = list(range(row_count))
    sizes = np.bincount(components, minlength=row_count).tolist()
    size_limit = get_related_group_limit(row_count)

    def find_root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for first, second in zip(components[links.first].tolist(), components[links.second].tolist(), strict=True):
        first_root, second_root = find_root(first), find_root(second)
        if first_root != second_root and sizes[first_root] + sizes[second_root] <= size_limit:
            parents[second_root] = first_root
            sizes[first_root] += sizes[second_root]
    return np.array([find_root(node) for node in components.tolist()], dtype=np.int64)


def assign_group_splits(
    ids: Sequence[str],
    groups: Sequence[str | None],
    splits: Sequence[str | None],
    strata: Sequence[str | None],
    links: SimilarityLinks,
    *,
    fractions: Mapping[str, float],
    fill_empty_splits: bool,
    seed: int,
    previous_splits: Sequence[str | None] | None = None,
    priorities: Floats | None = None,
) -> tuple[list[str | None], list[str | None]]:
    """Return `groups` and `splits` with each None filled in. All sequences have one entry per sample.

    A sample without a group is new, and joins the existing samples that it is linked to. The remaining new groups go to
    the holdout splits that are short of their `fractions` of the new samples, stratum by stratum, and otherwise to
    train. They are taken by ascending `priorities`, from 0 to 1, and at random where those are NaN. With
    `fill_empty_splits`, no holdout split stays empty, even if every group is too large for it.

    With `previous_splits`, samples are being regrouped: a group whose samples had one split keeps it, and `fractions`
    refers to all samples.
    """
    groups, splits = list(groups), list(splits)
    is_new = np.array([group is None for group in groups])
    new_groups, links_to_existing = _group_new_rows(links, is_new)
    group_sizes = Counter(groups if links_to_existing else ())
    size_limit = get_related_group_limit(len(ids))
    unassigned_groups = []
    for key, rows in new_groups.items():
        anchors = [row for row, gap in links_to_existing[key] if gap < 1]
        if not anchors:
            related_rows = (
                row
                for row, _ in links_to_existing[key]
                if len(rows) == 1 or len(rows) + group_sizes[groups[row]] <= size_limit
            )
            anchors = list(islice(related_rows, 1))
        anchors.sort(key=lambda row: splits[row] not in ("val", "test"))
        fixed_splits = {splits[row] for row in (*anchors, *rows)} - {None}
        split = EXCLUDED_SPLIT if len(fixed_splits) > 1 else next(iter(fixed_splits), None)
        if split is None and previous_splits:
            distinct_splits = {previous_splits[row] for row in rows} - {None}
            split = distinct_splits.pop() if len(distinct_splits) == 1 else None
        group_id = groups[anchors[0]] if anchors else ids[rows[0]]
        for row in rows:
            groups[row] = group_id
            splits[row] = splits[row] or split
        if split is None:
            unassigned_groups.append(rows)
    quota = _Quota(splits, strata, is_new | (previous_splits is not None), fractions)
    _assign_by_quota(_sort_by_priority(unassigned_groups, priorities, seed), splits, quota)
    for split, fraction in fractions.items():
        if fill_empty_splits and fraction and split not in splits:
            _fill_empty_split(split, unassigned_groups, splits, strata, quota)
    return groups, splits


def _group_new_rows(
    links: SimilarityLinks, is_new: Mask
) -> tuple[dict[int, Group], defaultdict[int, list[tuple[int, float]]]]:
    """Return the groups of the new rows and, under the same keys, their links as (existing row, gap)."""
    keys = form_groups(links.filter(is_new[links.first] & is_new[links.second]), len(is_new))
    new_groups = defaultdict(list)
    for row in np.flatnonzero(is_new).tolist():
        new_groups[keys[row]].append(row)
    links_to_existing = defaultdict(list)
    crossing = links.filter(is_new[links.first] != is_new[links.second])
    for first, second, gap in zip(
        crossing.first.tolist(), crossing.second.tolist(), crossing.gap.tolist(), strict=True
    ):
        new_row, existing_row = (first, second) if is_new[first] else (second, first)
        links_to_existing[keys[new_row]].append((existing_row, gap))
    return new_groups, links_to_existing


class _Quota:
    """Tracks how many samples of a batch each holdout split still needs, per stratum and in total.

    The shortfall of earlier batches only decides how a fraction is rounded to whole groups. It cannot set the fraction:
    labelling removes samples from the unlabelled stratum mostly in train, so that stratum's val and test look overfull.
    """

    def __init__(
        self, splits: Sequence[str | None], strata: Sequence[str | None], in_batch: Mask, fractions: Mapping[str, float]
    ) -> None:
        self.fractions = fractions
        self.has_earlier_batches = not in_batch.all()
        self._strata = strata
        self._stratum_sizes = Counter(compress(strata, in_batch))
        self._shortfalls = self._count_shortfalls(splits, in_batch)
        self._earlier_shortfalls = self._count_shortfalls(splits, ~in_batch)
        for split in fractions:
            self._earlier_shortfalls[split, None] = self._earlier_shortfalls[split, _ALL_STRATA]

    def compute_gain(self, split: str, rows: Group) -> float:
        """Return the fall in the sum of squared shortfalls, each over its stratum's size, if `rows` join `split`."""
        strata = self._strata
        counts = Counter(strata[row] for row in rows).items() if len(rows) > 1 else [(strata[rows[0]], 1)]
        return sum(
            count * (2 * self._get_shortfall(split, stratum, count) - count) / self._stratum_sizes[stratum]
            for stratum, count in counts
        )

    def has_capacity(self, split: str, sample_count: int) -> bool:
        """Return whether `sample_count` more samples bring `split` nearer to its fraction of the whole batch."""
        return 2 * self._get_shortfall(split, _ALL_STRATA, sample_count) - sample_count > TOLERANCE

    def add_samples(self, split: str, rows: Group) -> None:
        self._shortfalls[split, _ALL_STRATA] -= len(rows)
        for row in rows:
            self._shortfalls[split, self._strata[row]] -= 1

    def _count_shortfalls(self, splits: Sequence[str | None], mask: Mask) -> defaultdict[tuple[str, object], float]:
        shortfalls = defaultdict[tuple[str, object], float](float)
        for (current_split, stratum), count in Counter(compress(zip(splits, self._strata, strict=True), mask)).items():
            for (split, fraction), key in product(self.fractions.items(), (stratum, _ALL_STRATA)):
                shortfalls[split, key] += count * (fraction - (current_split == split))
        return shortfalls

    def _get_shortfall(self, split: str, stratum: object, sample_count: int) -> float:
        rounding = max(-sample_count / 2, min(sample_count / 2, self._earlier_shortfalls[split, stratum]))
        return self._shortfalls[split, stratum] + rounding


def _sort_by_priority(groups: list[Group], priorities: Floats | None, seed: int) -> list[Group]:
    """Sort `groups` by their lowest priority, and place those without one at random."""
    shuffled = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups)).tolist()]
    if priorities is None or not groups or np.isnan(priorities).all():
        return shuffled
    starts = np.cumsum([0, *map(len, shuffled[:-1])])
    keys = np.fmin.reduceat(priorities[np.fromiter(chain.from_iterable(shuffled), np.int64)], starts)
    keys = np.where(np.isnan(keys), np.arange(len(keys)) / len(keys), keys)
    return [shuffled[index] for index in np.argsort(keys, kind="stable").tolist()]


def _assign_by_quota(groups: list[Group], splits: list[str | None], quota: _Quota) -> None:
    """Set `splits` for each group: to a holdout split if that brings its strata nearer to their quota, or else train.

    A later batch can have too few samples per stratum for any quota to round up to one, so its total is met as well.
    """

    def move_group(rows: Group, split: str) -> None:
        quota.add_samples(split, rows)
        for row in rows:
            splits[row] = split

    def is_needed(split: str, rows: Group) -> bool:
        has_capacity = not quota.has_earlier_batches or quota.has_capacity(split, len(rows))
        return has_capacity and quota.compute_gain(split, rows) > TOLERANCE

    for rows in groups:
        move_group(rows, next((split for split in quota.fractions if is_needed(split, rows)), "train"))
    if not quota.has_earlier_batches:
        return
    for split in quota.fractions:
        candidates = [rows for rows in groups if splits[rows[0]] == "train" and quota.has_capacity(split, len(rows))]
        for rows in _iterate_by_gain(candidates, split, quota):
            if quota.has_capacity(split, len(rows)):
                move_group(rows, split)


def _iterate_by_gain(groups: list[Group], split: str, quota: _Quota) -> Iterator[Group]:
    """Yield the group with the highest current gain. Gains only fall, so a stale one is recomputed when it is next."""
    heap = sorted((-quota.compute_gain(split, rows), index) for index, rows in enumerate(groups))
    while heap and quota.has_capacity(split, 1):
        stored_loss, index = heappop(heap)
        current_loss = -quota.compute_gain(split, groups[index])
        if current_loss > stored_loss:
            heappush(heap, (current_loss, index))
        else:
            yield groups[index]


def _fill_empty_split(
    split: str, groups: list[Group], splits: list[str | None], strata: Sequence[str | None], quota: _Quota
) -> None:
    """Move the group with the highest gain from train to `split`, avoiding one that holds all of a stratum.

    If train has only one group, a group of the other holdout split moves, unless that too has only one.
    """
    train_sizes = Counter(stratum for stratum, name in zip(strata, splits, strict=True) if name == "train")

    def score_group(rows: Group) -> tuple[int, float]:
        stratum_counts = Counter(strata[row] for row in rows)
        emptied_count = sum(train_sizes[stratum] == count for stratum, count in stratum_counts.items())
        return -emptied_count, quota.compute_gain(split, rows)

    split_sizes = Counter(splits)
    movable = [rows for rows in groups if len(rows) < split_sizes[splits[rows[0]]]]
    candidates = [rows for rows in movable if splits[rows[0]] == "train"] or movable
    for row in max(candidates, key=score_group, default=[]):
        splits[row] = split
