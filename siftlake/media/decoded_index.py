"""Indexing of a video by decoding it, for streams whose packet timestamps do not identify their frames.

These are raw streams, MPEG program streams, recordings joined across a clock reset, and interlaced H.264 that stores
each field in its own packet.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from siftlake.arrays import Ints, Mask
from siftlake.errors import InvalidImageError
from siftlake.media.timeline import Seconds
from siftlake.media.video_packets import RAW_FORMATS, Packet, decode_packets, demux_packets, open_video, prepare_decoder
from siftlake.parallel import get_core_count

ASSUMED_FRAME_RATE = 25  # of a raw stream that declares none; FFmpeg and players assume the same
MAX_DECLARED_FRAME_RATE = 240  # a higher value is the clock rate of a stream with a variable frame rate


class DecodedIndex(NamedTuple):
    times: Seconds  # of each frame, in presentation order, from 0
    packet_indices: Ints  # of each frame
    packet_timestamps: Ints  # the index of the frame that each packet starts, or -1
    is_key_packet: Mask
    has_assumed_rate: bool


def index_by_decoding(path: str) -> DecodedIndex:
    """Find the presentation order by numbering the packets, and reading those numbers from the decoded frames."""
    packet_rows: list[tuple[float, bool]] = []  # the declared time, or NaN; and whether it is a key packet
    with open_video(path) as (container, stream):
        is_raw = container.format.name in RAW_FORMATS

        def number_packets() -> Iterator[Packet]:
            for index, packet in enumerate(demux_packets(container, stream)):
                seconds = np.nan if packet.pts is None or is_raw else float(packet.pts * packet.time_base)
                packet_rows.append((seconds, packet.is_keyframe))
                packet.pts, packet.dts = index, None
                yield packet

        decoder = prepare_decoder(stream, get_core_count(), skip_loop_filter="all", skip_idct="all")
        numbers = (frame.pts for frame, _ in decode_packets(decoder, number_packets()) if frame)
        packet_indices = np.array([number for number in dict.fromkeys(numbers) if number is not None], np.int64)
        is_plausible = decoder.name != "mjpeg" and 0 < (decoder.framerate or 0) <= MAX_DECLARED_FRAME_RATE
        frame_rate = decoder.framerate if is_plausible else None if is_raw else stream.guessed_rate
    packet_times, key_flags = np.array(packet_rows, np.float64).reshape(-1, 2).T
    is_key_packet = key_flags > 0
    packet_indices = packet_indices[np.maximum.accumulate(is_key_packet)[packet_indices]]
    if not len(packet_indices):
        raise InvalidImageError("damaged video: no frame could be decoded")
    packet_timestamps = np.full(len(packet_rows), -1)
    packet_timestamps[packet_indices] = np.arange(len(packet_indices))
    intervals = np.diff(packet_times[packet_indices])
    intervals[~(intervals > 0)] = 1 / float(frame_rate or ASSUMED_FRAME_RATE)  # unknown, or a clock reset
    times = np.concatenate([[0], np.cumsum(intervals)]).round(6)
    return DecodedIndex(times, packet_indices, packet_timestamps, is_key_packet, is_raw and not frame_rate)
