"""The PSKUS and METC layout, a held-out site, and segments."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import siftlake
from siftlake import SiftlakeError
from siftlake.training.inference.temporal_smoothing import find_segments
from tests.support.basics import create_class_directories, create_image, query_rows, query_value, write_file
from tests.support.recipes import write_movement_json, write_movement_table
from tests.support.videos import write_video

CODES = [None] * 10 + [3] * 20


@pytest.fixture
def root(tmp_path):
    return write_video(tmp_path / "DataSet1/Videos/x.mp4").parents[1]


def select_frames(lake, condition):
    query = f"SELECT frame FROM samples LEFT JOIN labels ON id = sample_id WHERE {condition} ORDER BY 1"
    return [frame for (frame,) in query_rows(lake, query)]


def test_ambiguous_frames_keep_their_labels_and_are_excluded_until_the_options_change(lake, root):
    write_movement_json(root / "Annotations/Annotator1/x.json", CODES)
    write_movement_table(root / "Annotations/Annotator2/x.csv", [*CODES[:24], *[4] * 6])
    counts = siftlake.ingest(lake, root, fps=10, margin=0.2).annotations
    assert select_frames(lake, "split = 'excluded'") == [8, 9, 10, 11, *range(22, 30)]
    assert (counts.disputed, counts.near_change, query_value(lake, "SELECT count(*) FROM label_history")) == (6, 6, 60)
    assert select_frames(lake, "label = 'not washing'") == list(range(10))
    assert siftlake.ingest(lake, root, margin=0.2).run is None
    siftlake.skip(lake, where="frame = 9", unusable=True, restore=True)
    siftlake.skip(lake, where="frame = 0", unusable=True)
    siftlake.label(lake, root / "Annotations", margin=0.1, keep_disputed=True)
    assert select_frames(lake, "split = 'excluded'") == [0, 10, 23, 24]


@pytest.mark.parametrize(("step", "codes"), [(0.1, CODES), (100, CODES), (200, CODES[::2]), (100, CODES[:20])])
def test_table_is_aligned_by_its_timestamps(lake, root, step, codes):
    write_movement_table(root / "Annotations/Annotator1/x.csv", codes, step)
    siftlake.ingest(lake, root, fps=5)
    assert select_frames(lake, "label = '3'") == list(range(10, 22 if len(codes) == 20 else 30, 2))


def test_mismatched_files_are_reported_and_the_rest_are_imported(lake, root):
    write_movement_json(root / "Annotations/Annotator1/x.json", CODES)
    write_movement_json(root / "Annotations/Annotator2/x.json", CODES * 2)
    write_movement_json(root / "Annotations/Annotator3/y.json", CODES)
    write_file(root / "Annotations/Annotator4/x.csv", "frame_time,is_washing,movement_code\n0,maybe,1\n")
    reasons = " ".join(problem.reason for problem in siftlake.ingest(lake, root).annotations.problems)
    assert all(expected in reasons for expected in ("60 frames, and the video 30", "matches 0 videos", "row 2 is not"))
    assert query_rows(lake, "SELECT DISTINCT annotator FROM label_history") == [("Annotator1",)]


def test_held_out_site_remains_the_whole_test_split_as_it_grows(lake, tmp_path, tiny_vit):
    for start, name in enumerate(("north", "South")):
        create_class_directories(tmp_path / "sites" / name, 5, start=10 * start)
    siftlake.ingest(lake, tmp_path / "sites")
    with pytest.raises(SiftlakeError, match="'north', 'south'"):
        siftlake.split(lake, hold_out="top_folder=east")
    assert siftlake.split(lake, hold_out="top_folder=South").samples["test"] == 15
    for number in range(8):
        write_file(tmp_path / f"sites/{('north', 'South')[number % 2]}/{number}.png", create_image(500 + number))
    siftlake.ingest(lake, tmp_path / "sites")
    siftlake.split(lake)
    assert query_rows(lake, "SELECT DISTINCT path LIKE 'South%' = (split = 'test') FROM samples") == [(True,)]
    assert siftlake.split(lake, hold_out="none").samples["test"] < 8


@given(st.integers(0, 999), st.integers(1, 60), st.floats(0, 3))
def test_segments_cover_the_video_and_have_the_minimum_duration(seed, count, min_seconds):
    rng = np.random.default_rng(seed)
    times, probabilities = np.cumsum(rng.uniform(0.05, 1, count)), rng.dirichlet([0.3] * 3, count)
    segments = find_segments(times, times[-1] + 0.1, probabilities, min_seconds)
    assert [segment.start_s for segment in segments] == [times[0], *(segment.end_s for segment in segments[:-1])]
    assert segments[-1].end_s == times[-1] + 0.1
    assert len(segments) == 1 or all(segment.end_s - segment.start_s >= min_seconds for segment in segments)
    assert len(find_segments(times, times[-1] + 0.1, probabilities, 0)) == 1 + np.count_nonzero(
        np.diff(probabilities.argmax(axis=1))
    )
