"""Transport, program and raw streams, and the colour matrix of untagged video."""

import av
import numpy as np
import pytest

from siftlake.media.video import scan_video
from tests.support.videos import create_numbered_frame, read_frame_number, write_video

X265_OPTIONS = {"x265-params": "log-level=none:keyint=12:pools=none", "preset": "ultrafast"}
MPEG2_OPTIONS = {"g": "12", "bf": "2", "qmax": "3"}


def read_frame_numbers(video, indices):
    return [read_frame_number(rgb) for _, rgb in video.decode_frames(np.array(indices))]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.ts", "libx264", {}),
        ("a.m2ts", "libx264", {}),
        ("interlaced.ts", "libx264", {"flags": "+ildct+ilme"}),
        ("mpeg2.ts", "mpeg2video", MPEG2_OPTIONS),
        ("a.mpg", "mpeg2video", MPEG2_OPTIONS),
        ("h264.mpg", "libx264", {}),
        ("a.vob", "mpeg2video", MPEG2_OPTIONS),
        ("a.m2v", "mpeg2video", MPEG2_OPTIONS),
        ("a.h264", "libx264", {}),
        ("a.hevc", "libx265", X265_OPTIONS),
        ("a.flv", "libx264", {}),
        ("a.wmv", "wmv2", {"qmax": "3"}),
    ],
)
def test_frames_are_in_presentation_order_at_the_declared_rate(tmp_path, name, codec, options):
    video = scan_video(str(write_video(tmp_path / name, 40, rate=30, codec=codec, options=options)))
    assert video.times - video.times[0] == pytest.approx(np.arange(40) / 30, abs=1e-3)
    assert video.times[0] == 0 or name == "a.flv"
    assert not video.has_assumed_rate
    for indices in (range(40), [1, 11, 12, 25, 39], [23]):
        assert read_frame_numbers(video, indices) == list(indices)


@pytest.mark.parametrize(("name", "codec", "options"), [("a.mjpeg", "mjpeg", {})])
def test_raw_stream_without_a_frame_rate_reports_the_assumed_one(tmp_path, name, codec, options):
    video = scan_video(str(write_video(tmp_path / name, 5, codec=codec, options=options)))
    assert video.has_assumed_rate
    assert video.times == pytest.approx(np.arange(5) / 25)
    assert read_frame_numbers(video, [0, 4]) == [0, 4]


def test_joined_transport_streams_keep_every_frame(tmp_path):
    frames = [create_numbered_frame(number) for number in range(40)]
    segments = [write_video(tmp_path / f"{start}.ts", frames[start : start + 20]).read_bytes() for start in (0, 20)]
    (tmp_path / "joined.ts").write_bytes(b"".join(segments))
    video = scan_video(str(tmp_path / "joined.ts"))
    assert video.times == pytest.approx(np.arange(40) / 10)
    assert read_frame_numbers(video, range(40)) == list(range(40))


@pytest.mark.parametrize("name", ["a.ts", "a.h264"])
def test_stream_that_starts_inside_a_group_of_pictures_begins_at_its_key_frame(tmp_path, name):
    data = write_video(tmp_path / name, 48).read_bytes()
    (tmp_path / name).write_bytes(data[len(data) * 2 // 5 :])
    video = scan_video(str(tmp_path / name))
    numbers = read_frame_numbers(video, range(len(video.times)))
    assert numbers[0] in (12, 24, 36)
    assert numbers == list(range(numbers[0], 48))


def write_untagged_video(path, size, matrix):
    frame = av.VideoFrame.from_ndarray(np.full((size[1], size[0], 3), (200, 30, 30), np.uint8), "rgb24")
    planes = frame.reformat(format="yuv420p", dst_colorspace=matrix).to_ndarray()
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, {"preset": "ultrafast"}, width=size[0], height=size[1])
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")) + stream.encode())
    return path


@pytest.mark.parametrize(("size", "matrix"), [((1280, 720), "ITU709"), ((720, 1280), "ITU709"), ((720, 576), "ITU601")])
def test_untagged_video_uses_the_colour_matrix_of_its_size(tmp_path, size, matrix):
    ((_, rgb),) = scan_video(str(write_untagged_video(tmp_path / "a.mp4", size, matrix))).decode_frames(np.array([0]))
    assert rgb[80, 16].tolist() == pytest.approx([200, 30, 30], abs=3)
