"""Each batch gets its fraction of val and test, and labels that precede the first model reach val."""

from collections import Counter

import numpy as np
import pytest

import siftlake
from siftlake.curation.splits import assign_group_splits
from tests.curation.test_splits import create_links
from tests.support.basics import write_file
from tests.support.split_lakes import get_splits, import_columns, ingest_vectors, make_random_vectors

NAMES = [f"{index:03}.png" for index in range(100)]


def assign_batch(groups, splits, strata, pairs=(), seed=0):
    """Assign the rows of `strata` beyond those of `groups` and `splits`."""
    padding, ids = [None] * (len(strata) - len(groups)), [str(index) for index in range(len(strata))]
    options = {"fractions": {"test": 0.1, "val": 0.1}, "fill_empty_splits": False, "seed": seed}
    return assign_group_splits(ids, [*groups, *padding], [*splits, *padding], strata, create_links(pairs), **options)


@pytest.mark.parametrize("new_strata", [[None] * 70, ["ant"] * 70, [f"class{index}" for index in range(70)]])
def test_batch_gets_its_fraction_after_labelling_has_depleted_the_training_pool(new_strata):
    groups, splits = assign_batch([], [], [None] * 170)
    strata = ["ant" if split == "train" and index < 110 else None for index, split in enumerate(splits)]
    _, splits = assign_batch(groups, splits, strata + new_strata)
    assert Counter(splits[170:]) == {"train": 56, "val": 7, "test": 7}


@pytest.mark.parametrize("group_size", [1, 5])
def test_batches_of_one_group_add_up_to_the_fractions(group_size):
    groups, splits = [], []
    for start in range(0, 60 * group_size, group_size):
        pairs = [(start, start + offset) for offset in range(1, group_size)]
        groups, splits = assign_batch(groups, splits, [None] * (start + group_size), pairs)
    assert Counter(splits) == {"train": 48 * group_size, "val": 6 * group_size, "test": 6 * group_size}


def test_labels_move_a_class_into_val_only_before_the_first_model(lake):
    ingest_vectors(lake, NAMES, make_random_vectors(100))
    siftlake.split(lake)
    train_names = np.array(NAMES)[np.array(get_splits(lake, NAMES)) == "train"].tolist()
    result = import_columns(lake, train_names[:31], ["ant"] * 20 + ["bee"] * 8 + ["cow"] * 3)
    assert result.split_notes == ["3 samples moved to val, which had no 'ant', 'bee'."]
    splits = get_splits(lake, train_names)
    assert [splits[rows].count("val") for rows in (slice(20), slice(20, 28), slice(28, None))] == [2, 1, 0]
    siftlake.train(lake, minutes=0)
    import_columns(lake, train_names[31:50], ["dog"] * 19)
    siftlake.audit(lake)
    assert get_splits(lake, train_names) == splits


def test_class_of_a_few_large_groups_reaches_val_and_keeps_half_in_train(lake):
    ingest_vectors(lake, NAMES, make_random_vectors(100))
    import_columns(lake, NAMES, ["rare"] * 12 + ["common"] * 88, lot=[index // 4 for index in range(100)])
    siftlake.split(lake)
    assert Counter(get_splits(lake, NAMES[:12])) == {"train": 8, "val": 4}


def test_covering_val_keeps_the_classes_of_other_label_sets_in_train(lake):
    names, lots = NAMES[:32], [index // 8 for index in range(32)]
    ingest_vectors(lake, names, make_random_vectors(32))
    import_columns(lake, names, [lot // 2 for lot in lots], lot=lots)
    faces = "".join(f"{name},{['front', 'back'][lot % 2]}\n" for name, lot in zip(names, lots, strict=True))
    siftlake.label(lake, write_file(lake.parent / "faces.csv", "file,label\n" + faces), label_set="face")
    for seed in range(4):
        siftlake.split(lake, test=0, redraw=True, seed=seed)
        train_lots = {lot for lot, split in zip(lots, get_splits(lake, names), strict=True) if split == "train"}
        assert train_lots in ({0, 3}, {1, 2})
