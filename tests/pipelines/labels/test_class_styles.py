from functools import partial

import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.pipelines.labels.class_styles import STYLES_QUERY, resolve_class_styles, set_class_style
from tests.support.basics import query_rows


def load_styles(lake, task="classify"):
    """Return the key and the colour of each class of `task`, by name."""
    snapshot = Snapshot(Lake.open(lake), read_runs(Lake.open(lake)), "photos")
    styles = resolve_class_styles(snapshot.query_frame(STYLES_QUERY, "default"))
    return {style.name: (style.key, style.colour) for style in styles if style.task == task}


@pytest.fixture
def set_style(small_lake):
    return partial(set_class_style, Lake.open(small_lake), "photos", "default")


def test_default_keys_and_colours_survive_new_classes_renames_and_undo(small_lake):
    box = {"label": "dent", "x1": 1, "y1": 1, "x2": 9, "y2": 9}
    siftlake.annotate(small_lake, "ann", boxes={"red/000.png": [box]})
    box_styles = load_styles(small_lake, "detect")
    undone_run = siftlake.annotate(small_lake, "ann", labels={"red/000.png": "typo"}).run
    paths = [path for (path,) in query_rows(small_lake, "SELECT path FROM samples ORDER BY path")]
    siftlake.annotate(small_lake, "ann", labels={path: f"z{index:02}" for index, path in enumerate(paths)})
    expected = load_styles(small_lake)
    assert (expected["z00"][0], expected["z11"][0]) == ("2", "shift+3")
    assert len({colour for _, colour in [*expected.values(), *box_styles.values()]}) == 14

    siftlake.undo(small_lake, undone_run)
    siftlake.annotate(small_lake, "ann", labels={"red/001.png": "ant"})
    siftlake.classes(small_lake, rename={"z00": "bee", "z01": "z05"})
    styles = load_styles(small_lake)
    assert styles.pop("bee") == expected["z00"]
    assert styles.pop("ant")[0] == "shift+4"
    assert styles == {name: style for name, style in expected.items() if name not in ("typo", "z00", "z01")}
    assert load_styles(small_lake, "detect") == box_styles


def test_edited_keys_swap_and_can_be_undone(small_lake, set_style):
    for name in ("cat", "dog", "ant"):
        set_style("classify", name, "1", None, add=True)
    before = load_styles(small_lake)
    assert [key for key, _ in before.values()] == ["1", "2", "3"]
    assert set_style("classify", "Cat", "9", "#123456", add=True).run is None

    run_id = set_style("classify", "ant", "1", "#123456", add=False).run
    assert load_styles(small_lake) == {"cat": ("3", before["cat"][1]), "dog": before["dog"], "ant": ("1", "#123456")}
    siftlake.undo(small_lake, run_id)
    assert load_styles(small_lake) == before

    set_style("classify", "cat", "4", None, add=False)
    siftlake.annotate(small_lake, "ann", labels={"red/000.png": "cow"})
    assert [key for key, _ in load_styles(small_lake).values()] == ["4", "2", "3", "5"]
    for name, key, colour in (("cat", "s", None), ("cat", None, "red"), ("owl", "1", None)):
        with pytest.raises(SiftlakeError):
            set_style("classify", name, key, colour, add=False)


def test_the_first_mask_class_follows_the_background(small_lake, set_style):
    background = load_styles(small_lake, "segment")["background"]
    set_style("segment", "rust", "2", "#aa0000", add=True)
    assert load_styles(small_lake, "segment") == {"background": background, "rust": ("2", "#aa0000")}
    assert query_rows(small_lake, "SELECT class_id, label FROM classes ORDER BY 1") == [(0, "background"), (1, "rust")]
