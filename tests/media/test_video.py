from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from siftlake.errors import InvalidImageError
from siftlake.media.scene_change import SceneChangeDetector
from siftlake.media.timeline import find_frames_at, parse_seconds, sample_frames
from siftlake.media.video import scan_video
from tests.support.basics import write_file
from tests.support.videos import create_numbered_frame, read_frame_number, write_video

ENCODINGS = {
    "b-frames.mp4": {},
    "b-frames.mov": {},
    "b-frames.mkv": {},
    "b-frames.avi": {},
    "no-b-frames.avi": {"options": {"bf": "0"}},
    "open-groups.mp4": {"options": {"x264-params": "b-adapt=0:scenecut=0:open-gop=1"}},
    "rolling-refresh.mp4": {"options": {"bf": "0", "x264-params": "intra-refresh=1"}},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": "keyint=12:log-level=none"}},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2", "qmax": "5"}},
    "mpeg4.mp4": {"codec": "mpeg4", "options": {"bf": "2", "qmax": "5"}},
    "mjpeg.avi": {"codec": "mjpeg"},
    "vp8.webm": {"codec": "libvpx", "options": {"g": "12"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8"}},
    "fragments.mp4": {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}},
    "ntsc.mp4": {"rate": Fraction(30000, 1001)},
}


def decode_frame_numbers(video, frame_indices, thread_count=1):
    return {index: read_frame_number(rgb) for index, rgb in video.decode_frames(np.array(frame_indices), thread_count)}


@pytest.mark.parametrize("name", ENCODINGS)
def test_any_frame_selection_decodes_the_requested_frames(tmp_path, name):
    video = scan_video(str(write_video(tmp_path / name, 60, **ENCODINGS[name])))
    assert not video.is_truncated
    assert np.diff(video.times) == pytest.approx(np.full(59, float(1 / ENCODINGS[name].get("rate", 10))), abs=1e-3)
    rng = np.random.default_rng(0)
    for count in (1, 2, 5, 5, 20, 60):
        frame_indices = np.sort(rng.choice(60, count, replace=False))
        assert decode_frame_numbers(video, frame_indices, thread_count=1 + count % 2) == {
            index: index for index in frame_indices
        }
    for index in (11, 12, 23, 59):
        assert decode_frame_numbers(video, [index]) == {index: index}
    assert np.concatenate(video.partition_frames(np.arange(0, 60, 7), 3)).tolist() == list(range(0, 60, 7))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_frame_rate_keeps_exact_times(tmp_path, suffix):
    timestamps = [*range(0, 1000, 50), 1000, 3400, *range(3500, 4100, 100)]
    video = scan_video(str(write_video(tmp_path / f"a.{suffix}", len(timestamps), timestamps=timestamps)))
    assert video.times.tolist() == [timestamp / 1000 for timestamp in timestamps]
    assert video.times[sample_frames(video.times, 1)].tolist() == [0, 1, 4]
    assert not video.is_truncated


def test_late_start_time_is_subtracted(tmp_path):
    video = scan_video(str(write_video(tmp_path / "a.mkv", 3, timestamps=[60_000, 60_100, 60_200])))
    assert video.times.tolist() == [0, 0.1, 0.2]


def test_frames_hidden_by_an_edit_list_are_not_counted(tmp_path):
    video = scan_video(str(write_video(tmp_path / "a.mp4", 30, timestamps=list(range(-500, 2500, 100)))))
    assert (len(video.times), video.times[0], video.is_truncated) == (25, 0, False)
    assert decode_frame_numbers(video, [0, 10]) == {0: 5, 10: 15}


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_rotation_tag_is_applied(tmp_path, quarter_turns, mirrored):
    stored = np.rot90(create_numbered_frame(5)[:, ::-1] if mirrored else create_numbered_frame(5), -quarter_turns)
    path = write_video(
        tmp_path / "a.mp4",
        [stored],
        configure_stream=lambda stream: stream.set_display_rotation(90 * quarter_turns, mirrored),
    )
    ((_, rgb),) = scan_video(str(path)).decode_frames(np.array([0]))
    assert np.abs(rgb.astype(int) - create_numbered_frame(5)).mean() < 4


def test_colours_use_the_stream_colour_matrix(tmp_path):
    path = write_video(
        tmp_path / "a.mp4", 1, configure_stream=lambda stream: setattr(stream.codec_context, "colorspace", 1)
    )
    ((_, rgb),) = scan_video(str(path)).decode_frames(np.array([0]))
    assert rgb[80, 16].tolist() == pytest.approx([200, 30, 30], abs=4)


def test_twelve_bit_grey_uses_the_full_range(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 1, width=64, height=64, pix_fmt="gray16le")
        ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(ramp, "gray16le")) + stream.encode())
    ((_, rgb),) = scan_video(str(tmp_path / "a.mkv")).decode_frames(np.array([0]))
    assert (rgb.min(), rgb.max()) == (0, 255)


@pytest.mark.parametrize("fraction", [0.55, 0.6, 0.65, 0.7, 0.8])
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_truncated_file_yields_only_correctly_indexed_frames(tmp_path, name, fraction):
    path = write_video(tmp_path / name, 200, muxer_options={"movflags": "faststart"} if name == "a.mp4" else {})
    video = scan_video(str(write_file(path, path.read_bytes()[: int(fraction * path.stat().st_size)])))
    frames = decode_frame_numbers(video, range(len(video.times)))
    assert video.is_truncated
    assert 20 < len(frames) < 200
    assert all(index == number for index, number in frames.items())


def test_corrupt_key_frame_loses_only_dependent_frames(tmp_path):
    path = write_video(tmp_path / "a.mp4", 60)
    with av.open(str(path)) as container:
        key = [packet for packet in container.demux(video=0) if packet.is_keyframe][2]
    data = bytearray(path.read_bytes())
    data[key.pos + 4 : key.pos + key.size] = bytes(key.size - 4)
    frames = decode_frame_numbers(scan_video(str(write_file(path, bytes(data)))), range(60))
    assert set(frames) >= {*range(20), *range(36, 60)}
    assert all(index == number for index, number in frames.items())


def write_audio_only_file(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", 8000)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame) + stream.encode())


def test_files_without_frames_are_rejected_with_a_reason(tmp_path):
    write_audio_only_file(tmp_path / "sound.mp4")
    complete_file = write_video(tmp_path / "whole.mp4").read_bytes()
    write_file(tmp_path / "unfinished.mp4", complete_file[: len(complete_file) // 2])
    write_file(tmp_path / "empty.mp4", b"")
    write_file(tmp_path / "playlist.mp4", "ffconcat version 1.0\nfile whole.mp4\n")
    reasons = {"sound": "no video stream", "unfinished": "cut off", "empty": "not a video", "playlist": "not a video"}
    for name, reason in reasons.items():
        with pytest.raises(InvalidImageError, match=reason):
            scan_video(str(tmp_path / f"{name}.mp4"))


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=60), st.floats(0.05, 500))
def test_sampling_selects_the_frame_displayed_at_every_tick(intervals, fps):
    times = (np.cumsum(intervals) - intervals[0]) / 1000
    sampled = sample_frames(times, fps)
    assert set(find_frames_at(times, np.arange(int(times[-1] * fps) + 1) / fps)) <= set(sampled)
    assert len(sampled) <= times[-1] * fps + 2
    assert find_frames_at(times, times).tolist() == list(range(len(times)))


def test_parse_seconds_accepts_every_time_notation():
    notations = ["75.5", "75,5", "1:15.5", "00:01:15.500", "75.5 s", "1899-12-31 00:01:15.500"]
    assert [parse_seconds(text) for text in notations] == [75.5] * 6
    assert [parse_seconds(text) for text in ("", "-1", "nan", "1:2:3:4", "soon")] == [None] * 5


def test_scene_detector_ignores_noise_overlay_and_exposure_but_detects_a_small_object():
    rng, detector = np.random.default_rng(0), SceneChangeDetector()
    background = rng.integers(60, 180, (18, 32, 3)).repeat(20, 0).repeat(20, 1)

    def create_frame(gain=0, patch=None):
        rgb = background + gain + rng.normal(0, 6, background.shape)
        if patch:
            rgb[patch] = 250
        return rgb.clip(0, 255).astype(np.uint8)

    assert detector.detect_change(create_frame())
    assert not any(
        map(detector.detect_change, [create_frame(), create_frame(gain=15), create_frame(patch=np.s_[6:16, 600:608])])
    )
    assert detector.detect_change(create_frame(patch=np.s_[100:120, 300:332]))
