"""The numbers after a YOLO box: keypoints, a confidence, a track id, or further vertices."""

import json

import numpy as np
import pytest

from siftlake.formats.annotation_directory import find_annotations
from siftlake.formats.codecs.yolo.columns import infer_layout
from siftlake.formats.paths.listing import list_files
from tests.support.basics import write_file

BOX = "0.5 0.5 0.25 0.5"
CORNERS = (0.375, 0.25, 0.625, 0.75)


def read_rows(root, *files, config="names: [cat]"):
    write_file(root / "data.YAML", config)
    for index, rows in enumerate(files):
        write_file(root / f"labels/{index}.TXT", "".join(f"0 {row}\n" for row in rows))
    (parsed,) = find_annotations(root, list_files(root, "marker"))
    return parsed


@pytest.mark.parametrize(
    ("row", "attributes", "has_keypoints"),
    [
        (f"{BOX} 0.9", {"score": 0.9}, False),
        (f"{BOX} 3", {"track_id": "3"}, False),
        (f"{BOX} 0.9 1", {"score": 0.9, "track_id": "1"}, False),
        (f"{BOX} 0.9 17", {"score": 0.9, "track_id": "17"}, False),
        (f"2 {BOX}", {"track_id": "2"}, False),
        (f"{BOX} 0.45 0.3 2", {}, True),
        (f"{BOX} 0.45 0.3 2 0 0 0", {}, True),
        (f"{BOX} 0.45 0.3 1 0.55 0.3 1 0.5 0.7 0", {}, True),
        (f"{BOX} 0.45 0.3 2 0.55 0.7 1 0.8", {"score": 0.8}, True),
        (f"{BOX} 0.45 0.3 2 0.55 0.7 1 0.8 1", {"score": 0.8, "track_id": "1"}, True),
        (f"{BOX} 0.45 0.3 0.55 0.3 0.45 0.7 0.55 0.7", {}, True),
        (f"{BOX} 0.45 0.3 0.55 0.3 0 0 0.55 0.7 0.8", {"score": 0.8}, True),
        (f"{BOX} 0.45 0.3 0.99 0.55 0.3 0.12 0.45 0.7 0.97 0.55 0.7 0.93 0.8", {"score": 0.8}, True),
    ],
)
def test_extra_columns_do_not_change_the_box(tmp_path, row, attributes, has_keypoints):
    parsed = read_rows(tmp_path, [row])
    (shape,) = parsed.items[0].shapes
    assert (shape.label, (shape.x1, shape.y1, shape.x2, shape.y2), shape.outline) == ("cat", CORNERS, None)
    assert (json.loads(shape.attributes or "{}"), bool(+parsed.unsupported_counts)) == (attributes, has_keypoints)


def test_large_track_ids_are_recognised_by_their_recurrence(tmp_path):
    parsed = read_rows(tmp_path, *[[f"{BOX} 42", f"{BOX} 17"]] * 2)
    assert [json.loads(shape.attributes) for shape in parsed.items[1].shapes] == [
        {"track_id": "42"},
        {"track_id": "17"},
    ]


@pytest.mark.parametrize(
    ("rows", "cause", "task"),
    [
        ([f"{BOX} 45"], "angle", "track"),
        ([f"{BOX} 0.3", f"{BOX} -1.2"], "angle", None),
        ([f"{BOX} 0.55 0.6"], "kpt_shape", "segment"),
    ],
)
def test_ambiguous_rows_are_rejected_until_the_task_is_declared(tmp_path, rows, cause, task):
    parsed = read_rows(tmp_path, rows)
    assert (parsed.items, cause in next(iter(parsed.unreadable_files.values()))) == ([], True)
    if task:
        assert not read_rows(tmp_path, rows, config=f"names: [cat]\ntask: {task}").items[0].shapes[0].fault


def test_polygons_are_not_taken_for_keypoints():
    rng = np.random.default_rng(0)
    for _ in range(1000):
        angles = rng.uniform(0, 7) + np.linspace(0, 2 * np.pi, rng.integers(4, 20), endpoint=False)
        radii = rng.uniform(0.02, 0.3) * rng.uniform(0.8, 1, (len(angles), 1))
        rows = [
            (rng.uniform(0.3, 0.7, 2) + radii * np.column_stack([np.cos(angles), np.sin(angles)])).ravel().tolist()
            for _ in range(rng.integers(1, 4))
        ]
        layout = infer_layout([rows], "", None)
        assert [layout.split_row(row).coordinates for row in rows] == rows
