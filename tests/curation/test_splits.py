from collections import Counter

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from siftlake.curation.duplicates import SimilarityLinks
from siftlake.curation.splits import assign_group_splits, form_groups


def create_links(pairs, gap=0.1):
    first, second = np.array(pairs, np.int64).reshape(-1, 2).T
    return SimilarityLinks(first, second, np.full(len(first), gap, np.float32))


def assign_splits(count, pairs=(), groups=(), splits=(), strata=None, hold_out=True, fill_empty_splits=False, seed=0):
    def pad_with_none(values):
        return [*values, *[None] * (count - len(values))]

    ids = [f"s{row}" for row in range(count)]
    options = {
        "fractions": {"test": 0.1, "val": 0.1} if hold_out else {},
        "fill_empty_splits": fill_empty_splits,
        "seed": seed,
    }
    return assign_group_splits(
        ids, pad_with_none(groups), pad_with_none(splits), pad_with_none(strata or ()), create_links(pairs), **options
    )


def test_holdout_splits_get_a_tenth_of_each_class_and_none_of_a_tiny_class():
    strata = ["common"] * 200 + ["rare"] * 20 + ["pair"] * 2
    counts = Counter(zip(strata, assign_splits(222, strata=strata)[1], strict=True))
    assert [counts[name, "test"] for name in ("common", "rare", "pair")] == [20, 2, 0]
    assert [counts[name, "val"] for name in ("common", "rare", "pair")] == [20, 2, 0]


@given(st.lists(st.tuples(st.integers(0, 59), st.integers(0, 59)), max_size=50), st.integers(1, 59), st.integers(0, 9))
def test_duplicates_share_a_split_and_assignments_are_stable_as_data_arrives(pairs, initial_count, seed):
    before = assign_splits(initial_count, [pair for pair in pairs if max(pair) < initial_count], seed=seed)
    groups, splits = assign_splits(60, pairs, *before, seed=seed)
    assert (groups[:initial_count], splits[:initial_count]) == before
    assert None not in (*groups, *splits)
    assert all(
        splits[first] == splits[second] or "excluded" in (splits[first], splits[second]) for first, second in pairs
    )


def test_new_duplicate_of_two_splits_is_excluded():
    _, splits = assign_splits(4, [(0, 2), (1, 2), (1, 3)], ["a", "b"], ["train", "test"])
    assert splits == ["train", "test", "excluded", "test"]


def test_empty_fractions_assign_all_unlinked_samples_to_train():
    assert assign_splits(50, [(0, 1)], splits=["test"], hold_out=False)[1] == ["test", "test", *["train"] * 48]


def test_related_groups_are_capped_but_duplicate_groups_are_not():
    chain = [(row, row + 1) for row in range(199)]
    assert np.bincount(form_groups(create_links(chain, gap=1.5), 200)).max() == 8
    assert len(set(form_groups(create_links(chain), 200))) == 1


@given(st.lists(st.integers(1, 40), min_size=3, max_size=12), st.integers(0, 99))
@example(sizes=[1, 1, 14], seed=0)
def test_fill_empty_splits_works_for_any_group_sizes(sizes, seed):
    groups = np.arange(len(sizes)).repeat(sizes)
    pairs = [(row, row + 1) for row in np.flatnonzero(np.diff(groups) == 0)]
    _, splits = assign_splits(len(groups), pairs, fill_empty_splits=True, seed=seed)
    assert set(splits) == {"train", "val", "test"}
    assert len(set(zip(groups, splits, strict=True))) == len(sizes)
