import shutil

import numpy as np
import pytest

import siftlake
from siftlake import SiftlakeError
from tests.support.basics import create_image, query_rows, query_value, write_file
from tests.support.videos import create_numbered_frame, read_frame_number, write_video


@pytest.fixture
def clips(tmp_path):
    """Two videos with the same file name, each 3 s at 10 fps."""
    write_video(tmp_path / "clips/day1/video.mp4")
    write_video(tmp_path / "clips/day2/video.mp4", [create_numbered_frame(100 + number) for number in range(30)])
    return tmp_path / "clips"


def get_frame_labels(lake, video="day1/video.mp4"):
    return dict(
        query_rows(lake, f"SELECT frame, label FROM samples JOIN labels ON id = sample_id WHERE video = '{video}'")
    )


def test_frame_records_its_video_index_time_and_group(lake, clips):
    write_file(clips / "still.png", create_image(0))
    write_file(clips / "junk.avi", "text")
    result = siftlake.ingest(lake, clips)
    assert (result.added, result.videos.frames, result.rejected, result.already_there) == (7, 6, 1, 0)
    frames = query_rows(lake, "SELECT video, frame, time_s, uri FROM samples WHERE video IS NOT NULL ORDER BY path")
    assert [row[:3] for row in frames] == [
        (f"day{day}/video.mp4", 10 * second, second) for day in (1, 2) for second in range(3)
    ]
    assert [read_frame_number(row[3]) for row in frames] == [0, 10, 20, 100, 110, 120]
    assert query_value(lake, "SELECT count(DISTINCT group_id) FROM samples") == 3
    assert query_rows(lake, "SELECT frames, last_time_s, fps FROM videos") == [(30, 2.9, 1)] * 2


def test_repeated_ingest_adds_only_the_frames_of_a_higher_rate(lake, clips):
    siftlake.ingest(lake, clips, fps=2)
    assert siftlake.ingest(lake, clips).run is None
    assert siftlake.ingest(lake, clips, fps=10).added == 48
    write_video(clips / "later.mkv", 20)
    assert siftlake.ingest(lake, clips).added == 20


def test_moved_video_keeps_its_frames_and_labels(lake, clips, tmp_path):
    siftlake.ingest(lake, clips, labels="folders")
    moved = clips.rename(tmp_path / "archive")
    assert "missing" in {fault.problem for fault in siftlake.check(lake).faults}
    (moved / "day1/video.mp4").rename(moved / "day1/first.mp4")
    result = siftlake.ingest(lake, moved)
    assert (result.dataset, result.added, result.moved) == ("clips", 0, 2)
    assert get_frame_labels(lake, "day1/first.mp4") == {0: "day1", 10: "day1", 20: "day1"}
    assert siftlake.check(lake).ok
    shutil.copytree(moved, tmp_path / "backup")
    assert siftlake.ingest(lake, tmp_path / "backup", dataset="clips").run is None


def test_overwritten_video_is_new_and_only_its_labelled_frames_remain(lake, clips):
    siftlake.ingest(lake, clips, labels=write_file(clips.parent / "t.csv", "video,frame,label\nday1/video.mp4,10,cat"))
    write_video(clips / "day1/video.mp4", [create_numbered_frame(200 + number) for number in range(30)])
    result = siftlake.ingest(lake, clips)
    assert (result.added, result.overwritten) == (3, 1)
    rows = query_rows(lake, "SELECT uri, label FROM samples LEFT JOIN labels ON id = sample_id WHERE path LIKE 'day1%'")
    assert {read_frame_number(uri): label for uri, label in rows} == {10: "cat", 200: None, 210: None, 220: None}
    assert siftlake.check(lake).ok
    assert siftlake.label(lake, write_file(clips.parent / "u.csv", "video,label\nday1/video.mp4,dog")).labels.added == 3


def test_deleted_video_is_removed_only_by_prune_and_restored(lake, clips, tmp_path):
    siftlake.ingest(lake, clips, labels="folders")
    moved_file = (clips / "day1/video.mp4").rename(tmp_path / "away.mp4")
    assert (siftlake.ingest(lake, clips).missing, len(get_frame_labels(lake))) == (1, 3)
    siftlake.ingest(lake, clips, prune=True)
    assert not get_frame_labels(lake)
    assert siftlake.check(lake).ok
    moved_file.rename(clips / "day1/video.mp4")
    assert (siftlake.ingest(lake, clips).added, len(get_frame_labels(lake))) == (0, 3)


def test_single_file_source_can_be_copied(lake, clips):
    assert siftlake.ingest(lake, clips / "day1/video.mp4", copy=True).dataset == "video"
    shutil.rmtree(clips)
    assert siftlake.check(lake).ok


def test_idle_frames_are_skipped_and_counted(lake, tmp_path):
    write_video(
        tmp_path / "cam/a.mp4",
        [create_numbered_frame(1)] * 50 + [create_numbered_frame(2)] * 30 + [create_numbered_frame(1)] * 20,
    )
    result = siftlake.ingest(lake, tmp_path / "cam", fps=2, skip_idle=True)
    assert (query_rows(lake, "SELECT time_s FROM samples ORDER BY 1"), result.videos.idle) == ([(0,), (5,), (8,)], 17)
    assert siftlake.ingest(lake, tmp_path / "cam").run is None


def test_truncated_video_keeps_its_intact_frames_and_is_reported(lake, tmp_path):
    path = write_video(tmp_path / "cam/a.mkv", 100)
    write_file(path, path.read_bytes()[: path.stat().st_size // 2])
    result = siftlake.ingest(lake, path.parent)
    assert 2 < result.added < 10
    assert "cut off" in result.videos.damaged["a.mkv"] == query_value(lake, "SELECT damage FROM videos")


def test_no_video_spans_two_splits(lake, tmp_path, tiny_vit):
    for video in range(12):
        write_video(
            tmp_path / f"clips/{video}.mp4", [np.asarray(create_image(10 * video + n)) for n in range(4)], rate=1
        )
    siftlake.run(lake, tmp_path / "clips", encoder=tiny_vit, n=4)
    splits_by_video = query_rows(
        lake, "SELECT count(DISTINCT split), count(DISTINCT group_id), min(split) FROM samples GROUP BY video"
    )
    assert set(splits_by_video) == {(1, 1, "train"), (1, 1, "val"), (1, 1, "test")}


@pytest.mark.long
@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("video,start,end,label\n{},0,1,a\n{},1,1.6,b", {0: "a", 5: "a", 10: "b", 15: "b"}),
        ("Video;Start (s);End (s);Class\n{};0:00,4;00:00:01,2;a", {5: "a", 10: "a"}),
        ("clip,start_frame,end_frame,action\n{},5,10,a\n{},25,999,b", {5: "a", 10: "a", 25: "b"}),
        ("file,start_ms,end_ms,label\n{},500,1000,a", {5: "a"}),
        ("video,frame,label\n{},4,a\n{},5,b\n{},6,c", {5: "b"}),
        ("video,time_s,label\n{},0.4,a\n{},0.49,b\n{},0.6,c", {5: "b"}),
        ("video,label\n{},a", dict.fromkeys(range(0, 30, 5), "a")),
    ],
)
def test_tables_label_frames_and_intervals(lake, clips, table, expected):
    siftlake.ingest(
        lake, clips, fps=2, labels=write_file(clips.parent / "t.csv", table.replace("{}", "day1/video.mp4"))
    )
    assert get_frame_labels(lake) == expected
    assert not get_frame_labels(lake, "day2/video.mp4")


def test_ambiguous_or_invalid_video_rows_are_reported_and_skipped(lake, clips):
    siftlake.ingest(lake, clips)
    lines = ["video.mp4,0,1,a", "{},0,1.5,a", "{},0.5,2.5,b", "{},2,1,c", "{},9,9.5,d", "{},soon,1,e", "{},2.2,2.4,f"]
    text = "\n".join(["video,start,end,label", *lines]).replace("{}", "day1/video.mp4")
    counts = siftlake.label(lake, write_file(clips.parent / "t.csv", text)).labels
    assert [(problem.row, problem.reason) for problem in counts.problems] == [
        (2, "matches 2 samples"),
        (3, "its sample has another label in another row"),
        (4, "its sample has another label in another row"),
        (5, "it ends before it starts"),
        (6, "the video ends at 2.90 s"),
        (7, "'soon' is not a time"),
    ]
    assert (get_frame_labels(lake), counts.unsampled) == ({0: "a", 20: "b"}, 1)
    (problem,) = siftlake.label(
        lake, write_file(clips.parent / "t.csv", "video;ms;label\nday1/video.mp4;1,000;a")
    ).labels.problems
    assert "thousands" in problem.reason
    with pytest.raises(SiftlakeError, match="start_frame,end_frame"):
        siftlake.label(lake, write_file(clips.parent / "t.csv", "video,start,end,label\nday1/video.mp4,0,15,a"))


def test_every_annotator_is_stored_and_the_majority_label_is_current(lake, clips):
    intervals = [("ann", 0, 3, "wash"), ("bo", 0, 1.5, "wash"), ("bo", 1.5, 3, "dry"), ("cy", 0, 3, "dry")]
    text = "annotator,start_s,end_s,label,video\n" + "".join(
        f"{','.join(map(str, row))},day1/video.mp4\n" for row in intervals
    )
    siftlake.ingest(lake, clips, labels=write_file(clips.parent / "t.csv", text))
    assert get_frame_labels(lake) == {0: "wash", 10: "wash", 20: "dry"}
    assert query_rows(lake, "SELECT count(*), count(DISTINCT annotator), min(source) FROM label_history") == [
        (9, 3, "person")
    ]


def test_cvat_track_boxes_are_assigned_to_their_frames(lake, clips):
    siftlake.ingest(lake, clips / "day1")
    boxes = "".join(
        f'<box frame="{n}" outside="{int(n == 20)}" xtl="{n}" ytl="1" xbr="{n + 5}" ybr="9"/>' for n in range(9, 21)
    )
    meta = "<meta><job><mode>interpolation</mode></job></meta>"
    file = write_file(
        clips.parent / "a.xml", f'<annotations>{meta}<track id="7" label="car">{boxes}</track></annotations>'
    )
    assert siftlake.label(lake, file).annotations.unsampled == 10
    query = "SELECT frame, x1, attributes->>'track_id' FROM boxes JOIN samples ON id = sample_id"
    assert query_rows(lake, query) == [(10, 10, "7")]
