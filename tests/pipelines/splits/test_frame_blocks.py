"""Numbered frames of a recording are split by contiguous blocks; other numbered files are not."""

from itertools import pairwise

import numpy as np
import pytest

import siftlake
from siftlake.curation.sequences import dissolve_chained_blocks
from tests.curation.test_splits import create_links
from tests.support.basics import query_rows
from tests.support.split_lakes import get_splits, import_columns, ingest_vectors, make_random_vectors, make_recording


def count_test_train_boundaries(splits):
    return sum(set(pair) == {"test", "train"} for pair in pairwise(splits))


@pytest.mark.parametrize("labels", ["folders", None])
def test_recordings_are_split_by_blocks_in_natural_order(lake, labels):
    recordings = [[f"{name}/{index}.png" for index in range(60)] for name in "abc"]
    vectors = np.concatenate([make_recording(60, seed) for seed in range(3)])
    ingest_vectors(lake, [name for names in recordings for name in names], vectors, labels=labels)
    assert "180 numbered files look like consecutive frames" in siftlake.split(lake).split_notes[0]
    for names in recordings:
        splits = get_splits(lake, names)
        assert count_test_train_boundaries(splits) == 0
        assert 4 <= splits.count("test") <= 8 and 4 <= splits.count("val") <= 8
    assert siftlake.split(lake, by="none").split_notes == []
    assert count_test_train_boundaries(get_splits(lake, recordings[0])) > 4


def test_no_block_spans_declared_splits(lake):
    names = [f"{index}.png" for index in range(60)]
    ingest_vectors(lake, names, make_recording(60, seed=0))
    declared_splits = ["train", "train", "train", "train", "test"] * 12
    import_columns(lake, names, ["a"] * 60, split=declared_splits)
    assert "numbered files look like consecutive frames" in siftlake.split(lake).split_notes[0]
    assert get_splits(lake, names) == declared_splits
    assert query_rows(lake, "SELECT group_id FROM samples GROUP BY ALL HAVING count(DISTINCT split) > 1") == []


def test_few_late_frames_join_the_block_before_them(lake):
    names, vectors = [f"{index}.png" for index in range(104)], make_recording(104, seed=0)
    ingest_vectors(lake, names[:100], vectors[:100])
    siftlake.split(lake)
    ingest_vectors(lake, names, vectors)
    initial_group_count = siftlake.sql(lake, "SELECT count(DISTINCT group_id) FROM samples WHERE split > ''").item()
    assert sum(siftlake.split(lake).groups.values()) == initial_group_count


def test_unlabelled_files_sorted_by_class_are_assigned_at_random(lake):
    names = [f"photo_{index}.png" for index in range(200)]
    ingest_vectors(lake, names, make_random_vectors(4, seed=1).repeat(50, axis=0) + make_random_vectors(200))
    result = siftlake.split(lake)
    assert (result.split_notes, result.groups) == ([], {"train": 160, "val": 20, "test": 20})
    assert (np.array(get_splits(lake, names)).reshape(4, 50) == "test").any(axis=1).all()


def test_consecutive_numbers_without_a_measurable_order_are_held_out_contiguously_and_ungrouped(lake):
    names = [f"chip-{index}.png" for index in range(100)]
    ingest_vectors(lake, names, make_random_vectors(100))
    assert siftlake.split(lake).groups == {"train": 80, "val": 10, "test": 10}
    assert get_splits(lake, names) == ["test"] * 10 + ["val"] * 10 + ["train"] * 80
    assert siftlake.split(lake, redraw=True, seed=3).moved > 0
    assert count_test_train_boundaries(get_splits(lake, names)) == 0


def test_blocks_that_duplicates_chain_together_are_dissolved():
    leaders = np.arange(0, 100, 4).repeat(4)
    dissolved = dissolve_chained_blocks(leaders, create_links([(0, 5), (6, 9), (12, 16)]))
    assert dissolved.tolist() == [*range(12), *leaders[12:]]


def test_two_chained_blocks_are_dissolved_if_they_would_fill_a_holdout_split():
    leaders = np.arange(0, 20, 4).repeat(4)
    dissolved = dissolve_chained_blocks(leaders, create_links([(12, 16)]))
    assert dissolved.tolist() == [*leaders[:12], *range(12, 20)]


def test_the_label_check_accepts_a_scene_that_fills_one_block(lake):
    # Twenty scenes of 15 frames. The first is labelled a, but lies among the scenes of b.
    scene_offsets = np.array([1.0, *[-1.0] * 9, *[1.0] * 10])
    scenes = 0.5 * make_random_vectors(20) + 4 * np.outer(scene_offsets, np.eye(32)[0])
    vectors = scenes.repeat(15, axis=0) + 0.4 * make_random_vectors(300, seed=1)
    names = [f"frame{index}.png" for index in range(300)]
    labels = ["a"] * 150 + ["b"] * 150
    labels[80] = "b"
    ingest_vectors(lake, names, vectors)
    import_columns(lake, names, labels)
    assert "blocks" in " ".join(siftlake.split(lake, val=0, test=0).split_notes)
    siftlake.audit(lake)
    flagged = query_rows(lake, "SELECT path FROM issues JOIN samples ON id = sample_id WHERE kind = 'label'")
    assert flagged == [("frame80.png",)]
