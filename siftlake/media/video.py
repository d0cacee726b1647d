"""Decoding of selected video frames, upright and indexed in presentation order.

`scan_video` usually reads only the packets' timestamps. Decoding then covers only the packets that the frames need.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import Type
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from siftlake.arrays import Ints, Mask, Pixels
from siftlake.errors import InvalidImageError
from siftlake.media.bit_depth import Scales, convert_to_8_bit
from siftlake.media.decoded_index import index_by_decoding
from siftlake.media.raw_image import apply_orientation
from siftlake.media.timeline import Seconds, get_median_frame_duration, parse_seconds
from siftlake.media.video_packets import (
    RAW_FORMATS,
    STREAMING_FORMATS,
    Packet,
    decode_packets,
    demux_packets,
    open_video,
    prepare_decoder,
)

UNSPECIFIED_COLOUR_MATRIX = 2  # FFmpeg's AVCOL_SPC_UNSPECIFIED
PROGRESSIVE_FIELD_ORDERS = (0, 1)  # FFmpeg's AV_FIELD_UNKNOWN and AV_FIELD_PROGRESSIVE
HD_SIDES = (720, 1280)  # a frame is HD if its shorter or its longer side is at least this long
MAX_CODEC_DELAY_SECONDS = 0.5  # a later start time indicates a clip cut from a longer recording
MAX_REORDER_FRAMES = 16  # by which B-frames can be out of order
# The signs of a display matrix's first four terms -> the equivalent EXIF orientation
EXIF_ORIENTATIONS = {
    (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4, (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8,
}  # fmt: skip


@dataclass(frozen=True)
class Video:
    """The frame and packet index of a video file. Packets are numbered in storage order."""

    path: str
    times: Seconds  # of each frame, in presentation order
    packet_indices: Ints  # of each frame
    packet_timestamps: Ints
    is_key_packet: Mask  # whether decoding can start at each packet
    has_pts: bool  # false if only the decoder knows the presentation order, as in AVI with B-frames
    is_truncated: bool
    is_high_bit_depth: bool = False  # greyscale of more than 8 bits
    is_renumbered: bool = False  # `packet_timestamps` are frame indices from `index_by_decoding`, not the file's
    has_assumed_rate: bool = False  # `times` are based on ASSUMED_FRAME_RATE
    untagged_hd_matrix: str = "ITU709"  # the colour matrix of an HD frame that declares none

    def partition_frames(self, frame_indices: Ints, max_partitions: int) -> list[Ints]:
        """Split the sorted `frame_indices` at key frames, so that little is decoded by more than one partition."""
        if self.has_pts:
            gop_ids = np.cumsum(self.is_key_packet)[self.packet_indices[frame_indices]]
        else:
            gop_ids = np.zeros(len(frame_indices), np.int64)
        even_boundaries = len(frame_indices) * np.arange(1, max_partitions) // max_partitions
        boundaries = np.searchsorted(np.maximum.accumulate(gop_ids), gop_ids[even_boundaries])
        return [partition for partition in np.split(frame_indices, np.unique(boundaries)) if len(partition)]

    def decode_frames(
        self, frame_indices: Ints, thread_count: int = 1, scales: Scales | None = None
    ) -> Iterator[tuple[int, Pixels]]:
        """Yield the index and the upright RGB pixels of each of the sorted `frame_indices`, omitting corrupt frames."""
        for index, values in self.read_raw_frames(frame_indices, thread_count):
            yield index, convert_to_rgb(values, scales)

    def read_raw_frames(self, frame_indices: Ints, thread_count: int = 1) -> Iterator[tuple[int, NDArray[Any]]]:
        """Like `decode_frames`, but greyscale of more than 8 bits keeps its values, in the shape (rows, columns)."""
        decoded_count = 0
        for index, values in self._decode_arrays(frame_indices, thread_count):
            if index != frame_indices[decoded_count]:
                break
            yield index, values
            decoded_count += 1
        if decoded_count < len(frame_indices) and self.has_pts:
            # With intra refresh, decoding cannot start at every key packet, so retry from the first one.
            is_first_key_packet = np.arange(len(self.is_key_packet)) == self.is_key_packet.argmax()
            sequential_video = replace(self, is_key_packet=is_first_key_packet)
            yield from sequential_video._decode_arrays(frame_indices[decoded_count:], thread_count)

    def _decode_arrays(self, frame_indices: Ints, thread_count: int) -> Iterator[tuple[int, NDArray[Any]]]:
        with open_video(self.path) as (container, stream):
            decoder = prepare_decoder(stream, thread_count)
            reformatter = VideoReformatter()
            packets: Iterator[Packet] = islice(demux_packets(container, stream), len(self.packet_timestamps))
            if self.is_renumbered:
                packets = map(_set_timestamp, packets, map(int, self.packet_timestamps))
            decode = self._decode_by_timestamp if self.has_pts else _decode_sequentially
            for index, frame in decode(decoder, packets, frame_indices):
                yield index, _convert_to_array(frame, reformatter, self.untagged_hd_matrix)

    def _decode_by_timestamp(
        self, decoder: VideoCodecContext, packets: Iterator[Packet], frame_indices: Ints
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        packet_indices = self.packet_indices[frame_indices]
        index_by_pts = dict(zip(self.packet_timestamps[packet_indices].tolist(), frame_indices.tolist(), strict=True))

        def skip_unneeded_frames(range_packets: Iterator[Packet]) -> Iterator[Packet]:
            for packet in range_packets:
                if not (self.is_renumbered and packet.pts == -1):  # a second field is treated like the first
                    decoder.skip_frame = "DEFAULT" if packet.pts in index_by_pts else "NONREF"
                yield packet

        position = 0
        for first, last in self._find_packet_ranges(packet_indices):
            range_packets = islice(packets, first - position, last + 1 - position)
            for frame, is_intact in decode_packets(decoder, skip_unneeded_frames(range_packets)):
                if frame and is_intact and frame.pts in index_by_pts:
                    yield index_by_pts.pop(frame.pts), frame
            position = last + 1

    def _find_packet_ranges(self, packet_indices: Ints) -> list[tuple[int, int]]:
        """Return the inclusive, disjoint ranges of packets that must be decoded to display `packet_indices`."""
        key_packets = np.flatnonzero(self.is_key_packet)
        gop_ids = np.searchsorted(key_packets, packet_indices, "right") - 1
        # In an open group of pictures (GOP), a frame displayed before its key frame also depends on the previous GOP.
        needs_previous_gop = self.packet_timestamps[packet_indices] < self.packet_timestamps[key_packets[gop_ids]]
        starts = key_packets[np.maximum(gop_ids - needs_previous_gop, 0)]
        ends = packet_indices + self.is_renumbered  # the next packet may be the frame's second field
        ranges: list[tuple[int, int]] = []
        for first, last in sorted(zip(starts.tolist(), ends.tolist(), strict=True)):
            if ranges and first <= ranges[-1][1] + 1:
                first, previous_last = ranges.pop()
                last = max(last, previous_last)
            ranges.append((first, last))
        return ranges


def scan_video(path: str) -> Video:
    """Index the video at a local path or S3 URL. Raise InvalidImageError if it has no frame."""
    with open_video(path) as (container, stream):
        is_high_bit_depth = _is_high_bit_depth_grey(stream.codec_context.format)
        video = _index_by_timestamps(path, container, stream)
    video = video or Video(
        path, has_pts=True, is_truncated=False, is_renumbered=True, **index_by_decoding(path)._asdict()
    )
    return replace(video, is_high_bit_depth=is_high_bit_depth)


def convert_to_rgb(values: NDArray[Any], scales: Scales | None) -> Pixels:
    """Convert a frame from `Video.read_raw_frames` to 8-bit RGB of shape (rows, columns, 3)."""
    return values if values.ndim == 3 else convert_to_8_bit(values, scales)[0][..., None].repeat(3, axis=2)


def _index_by_timestamps(path: str, container: InputContainer, stream: av.VideoStream) -> Video | None:
    """Index the video without decoding it, or return None if its packets' timestamps do not identify its frames."""
    decoder = stream.codec_context
    format_name = container.format.name
    may_have_field_packets = decoder.name == "h264" and decoder.field_order not in PROGRESSIVE_FIELD_ORDERS
    if format_name in (*RAW_FORMATS, "mpeg") or (format_name in STREAMING_FORMATS and may_have_field_packets):
        return None
    has_pts = not (format_name == "avi" and decoder.has_b_frames)
    packets = _scan_packets(container, stream, has_pts)
    if packets is None:
        return None
    timestamps, is_key_packet, is_displayed = packets
    packet_indices = _sort_displayed_packets(timestamps, is_key_packet, is_displayed)
    time_base = stream.time_base or Fraction(1)
    times = timestamps[packet_indices] * float(time_base.numerator) / time_base.denominator
    is_truncated = _is_truncated(container, stream, times, len(timestamps))
    frame_count = _count_reliable_frames(times, has_pts) if is_truncated and decoder.has_b_frames else len(times)
    times = (times - _get_start_time(container, times[0], has_pts))[:frame_count].round(6)
    return Video(path, times, packet_indices[:frame_count], timestamps, is_key_packet, has_pts, is_truncated)


def _scan_packets(container: InputContainer, stream: av.VideoStream, has_pts: bool) -> tuple[Ints, Mask, Mask] | None:
    """Return each packet's timestamp, whether it is a key packet, and whether its frame is displayed.

    Return None if a timestamp is missing, or if a stream's clock is reset.
    """
    decoder = stream.codec_context
    is_streaming_format = container.format.name in STREAMING_FORMATS
    fields = array("q")
    previous_dts = None
    for packet in demux_packets(container, stream):
        timestamp = packet.pts if has_pts else packet.dts
        has_clock_reset = previous_dts is not None and packet.dts is not None and packet.dts <= previous_dts
        if timestamp is None or (is_streaming_format and has_clock_reset):
            return None
        previous_dts = packet.dts
        fields.extend((timestamp, packet.is_keyframe, _is_displayed(packet, decoder)))
    timestamps, key_flags, display_flags = np.array(fields, np.int64).reshape(-1, 3).T
    return timestamps, key_flags > 0, display_flags > 0


def _set_timestamp(packet: Packet, timestamp: int) -> Packet:
    packet.pts, packet.dts = timestamp, None
    return packet


def _sort_displayed_packets(timestamps: Ints, is_key_packet: Mask, is_displayed: Mask) -> Ints:
    """Return the packet index of each frame, in presentation order."""
    if not is_key_packet.any():
        raise InvalidImageError("damaged video: it has no key frame")
    first_key = is_key_packet.argmax()
    is_decodable = (np.arange(len(timestamps)) >= first_key) & (timestamps >= timestamps[first_key])
    packet_indices = np.flatnonzero(is_displayed & is_decodable)
    if not len(packet_indices):
        raise InvalidImageError("damaged video: it has no frame to show")
    return packet_indices[np.unique(timestamps[packet_indices], return_index=True)[1]]


def _get_start_time(container: InputContainer, first_frame_time: float, has_pts: bool) -> float:
    """Return the offset to subtract from every frame time."""
    if not has_pts or container.format.name in STREAMING_FORMATS:
        return first_frame_time
    start_time = first_frame_time if container.start_time is None else container.start_time / av.time_base
    return start_time if abs(start_time) > MAX_CODEC_DELAY_SECONDS else 0


def _is_high_bit_depth_grey(pixel_format: av.VideoFormat | None) -> bool:
    return pixel_format is not None and pixel_format.name.startswith("gray") and pixel_format.components[0].bits > 8


def _is_untagged_hd(frame: av.VideoFrame) -> bool:
    shorter_side, longer_side = sorted((frame.width, frame.height))
    is_hd = shorter_side >= HD_SIDES[0] or longer_side >= HD_SIDES[1]
    return is_hd and frame.colorspace == UNSPECIFIED_COLOUR_MATRIX and not frame.format.is_rgb


def _convert_to_array(frame: av.VideoFrame, reformatter: VideoReformatter, untagged_hd_matrix: str) -> NDArray[Any]:
    """Return upright 8-bit RGB, using the frame's colour matrix and range; or the raw values of high-bit-depth grey."""
    if _is_high_bit_depth_grey(frame.format):
        values = frame.to_ndarray()
    else:
        colour_matrix = untagged_hd_matrix if _is_untagged_hd(frame) else None
        rgb_frame = reformatter.reformat(frame, format="rgb24", src_colorspace=colour_matrix, threads=1)
        values = np.asarray(rgb_frame.to_ndarray(), np.uint8)
    matrix = frame.side_data.get(Type.DISPLAYMATRIX)
    signs = tuple(np.sign(np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]).tolist()) if matrix else ()
    return np.ascontiguousarray(apply_orientation(values, EXIF_ORIENTATIONS.get(signs, 1)))


def _decode_sequentially(
    decoder: VideoCodecContext, packets: Iterator[Packet], frame_indices: Ints
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Identify frames by counting them. Stop at the first corrupt frame, after which the count is unreliable."""
    requested_indices = set(frame_indices.tolist())
    for index, (frame, is_intact) in enumerate(decode_packets(decoder, packets)):
        if frame is None or not is_intact:
            return
        if index in requested_indices:
            yield index, frame


def _is_displayed(packet: Packet, decoder: VideoCodecContext) -> bool:
    """An edit list can hide frames, and VP8 stores hidden reference frames as separate packets."""
    return not packet.is_discard and (decoder.name != "vp8" or bool(memoryview(packet)[0] & 0x10))


def _is_truncated(container: InputContainer, stream: av.VideoStream, times: Seconds, packet_count: int) -> bool:
    """Return whether the file has fewer packets or a shorter duration than its header declares."""
    if container.format.name == "avi":  # its frame count includes the empty packets of dropped frames
        declared_duration = float(stream.frames * (stream.time_base or 0))
    elif stream.frames:
        return packet_count < len(stream.index_entries)
    else:
        declared_duration = parse_seconds(stream.metadata.get("DURATION", "0")) or 0
    return bool(times[-1] + 3 * np.diff(times).max(initial=0) < declared_duration)


def _count_reliable_frames(times: Seconds, has_pts: bool) -> int:
    """Count the leading frames of a truncated file whose index cannot be shifted by missing B-frames."""
    if not has_pts:
        return max(1, len(times) - MAX_REORDER_FRAMES)
    gap_indices = np.flatnonzero(np.diff(times) > 1.5 * get_median_frame_duration(times)) + 1
    return int(gap_indices[gap_indices >= len(times) - MAX_REORDER_FRAMES].min(initial=len(times)))
