import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

import siftlake
from siftlake import SiftlakeError
from siftlake.media.mask import RunLengthMask
from tests.support.basics import get_labels_by_path, query_rows, query_value
from tests.support.clustered_lake import list_images_in_split

BOX = {"label": "dent", "x1": 1, "y1": 2, "x2": 30, "y2": 40}


def test_annotator_can_restore_an_earlier_annotation(small_lake):
    for name, boxes in (("Cat", [BOX]), ("dog", []), (" cat ", [BOX | {"label": "Dent"}])):
        siftlake.annotate(small_lake, "ann", labels={"red/000.png": name}, boxes={"red/001.png": boxes})
    assert get_labels_by_path(small_lake) == {"red/000.png": "Cat"}
    assert query_rows(small_lake, "SELECT label, x2, source, annotator FROM boxes") == [("dent", 30, "person", "ann")]


def test_masks_use_common_pixel_values_regardless_of_class_order(small_lake):
    left_half = np.repeat([[0] * 48 + [1] * 48], 72, axis=0)
    siftlake.annotate(small_lake, "ann", masks={"red/000.png": (left_half, ["rust", "background", "unused"])})
    siftlake.annotate(small_lake, "ann", masks={"red/001.png": (1 - left_half, ["background", "rust"])})
    first, second = (np.asarray(Image.open(uri)) for (uri,) in query_rows(small_lake, "SELECT uri FROM masks"))
    assert (first == second).all()
    assert sorted(query_rows(small_lake, "SELECT label FROM classes")) == [("background",), ("rust",)]


def test_one_invalid_annotation_stores_nothing(small_lake):
    for invalid_arguments, message in [
        ({"boxes": {"red/001.png": [BOX | {"x2": 1}]}}, "no area"),
        ({"boxes": {"red/001.png": [{"x1": 1}]}}, "needs a label"),
        ({"masks": {"red/001.png": (np.zeros((5, 9), int), ["a"])}}, "Nothing was saved"),
        ({"masks": {"red/001.png": (np.ones((72, 96), int), ["a"])}}, "indices into its list"),
        ({"labels": {"red/001.png": " "}}, "needs a name"),
        ({"labels": {"red/001.png": 7}}, "must be a string"),
    ]:
        with pytest.raises(SiftlakeError, match=message):
            siftlake.annotate(small_lake, "ann", **{"labels": {"red/000.png": "cat"}} | invalid_arguments)
    assert query_value(small_lake, "SELECT (SELECT count(*) FROM annotations) + (SELECT count(*) FROM labels)") == 0
    assert siftlake.check(small_lake).ok


@given(arrays(np.uint16, array_shapes(min_dims=2, max_dims=2), elements=st.sampled_from([0, 7, 255])))
def test_run_length_encoding_round_trips(values):
    legend = {255: "void", 0: "a", 7: "b"}
    runs = RunLengthMask.from_values(values, legend)
    assert (np.array(runs.classes)[runs.decode()] == np.vectorize(legend.get, otypes=[object])(values)).all()


def test_hand_picked_val_labels_are_excluded_from_evaluation(labelled_lake):
    val, train = (
        [f"{number:03}.png" for number in list_images_in_split(labelled_lake, split)[:6]] for split in ("val", "train")
    )
    for paths, hand_picked in ((train, False), (val[:2], False), (val[2:], True)):
        labels = {path: str(int(path[:3]) % 3) for path in paths}
        siftlake.annotate(labelled_lake, "ann", labels=labels, hand_picked=hand_picked, label_set="few")
    assert siftlake.outlook(labelled_lake, label_set="few").held_out == 2
