"""Picks for one task, and the suggestions of picks that an annotator claims later."""

import pytest

import siftlake
from siftlake import SiftlakeError
from tests.support.basics import query_rows, query_value
from tests.support.clustered_lake import CLASS_NAMES, add_images


def test_images_with_class_labels_are_picked_for_boxes_until_they_have_boxes(labelled_lake):
    assert siftlake.select(labelled_lake, 5).picks == []
    picks = siftlake.select(labelled_lake, 5, task="detect", annotator="ann", top_up=True).picks
    assert len(picks) == query_value(labelled_lake, "SELECT count(*) FROM queue WHERE suggestion IS NULL") == 5

    siftlake.annotate(labelled_lake, "ann", labels={picks[0].sample_id: "ant"}, boxes={picks[1].sample_id: []})
    assert query_value(labelled_lake, "SELECT count(*) FROM queue") == 4
    assert len(siftlake.select(labelled_lake, 5, task="detect", annotator="ann", top_up=True).picks) == 1
    assert len(siftlake.select(labelled_lake, 5, task="segment", annotator="ann", top_up=True).picks) == 5
    with pytest.raises(SiftlakeError, match="class labels"):
        siftlake.select(labelled_lake, 5, task="detect", find=["ant"])


def test_picks_from_before_the_first_label_get_suggestions_when_they_are_claimed(lake, tmp_path):
    add_images(lake, tmp_path / "images", 90)
    siftlake.select(lake, 40)
    query = "SELECT path, split, suggestion FROM queue JOIN samples ON id = sample_id WHERE annotator = 'ann'"
    siftlake.select(lake, 15, annotator="ann", top_up=True)
    labels = {path: CLASS_NAMES[int(path[:3]) % 3] for path, *_ in query_rows(lake, query)}
    siftlake.annotate(lake, "ann", labels=labels)

    assert siftlake.select(lake, 15, annotator="ann", top_up=True).picks == []
    second_batch = query_rows(lake, query)
    assert len(second_batch) == 15
    for path, split, suggestion in second_batch:
        assert suggestion == (CLASS_NAMES[int(path[:3]) % 3] if split == "train" else None)
