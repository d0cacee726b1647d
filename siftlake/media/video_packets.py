"""Opening of video files, and demuxing and decoding of their packets."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.codeccontext import VideoCodecContext

from siftlake import s3
from siftlake.errors import InvalidImageError
from siftlake.media.files import open_file
from siftlake.media.limits import MAX_FRAME_PIXELS, PIXEL_BUDGET

RAW_FORMATS = ("h264", "hevc", "mpegvideo", "m4v", "mjpeg", "jpeg_pipe")  # elementary streams, which have no timestamps
STREAMING_FORMATS = ("mpegts", "mpeg", "dhav")  # their clock has an arbitrary start, and can be reset
INDEXED_FORMATS = ("mov", "matroska", "avi", "flv", "asf", "mxf", "ogg", "dv", "ivf", "yuv4mpegpipe")
# Without these, a playlist with a video's extension would make FFmpeg open other files and URLs.
CONTAINER_OPTIONS = {
    "format_whitelist": ",".join((*RAW_FORMATS, *STREAMING_FORMATS, *INDEXED_FORMATS)),
    "protocol_whitelist": "file",
}
DECODER_MEMORY_FACTOR = 3  # a decoder with its reference frames, relative to one image of the same size

type Packet = av.Packet[av.VideoStream]


@contextmanager
def open_video(path: str) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yield the file at a local path or S3 URL, and its first video stream. Raise InvalidImageError if it has none."""
    try:
        file = open_file(path) if s3.is_url(path) else Path(path)
        with av.open(file, "r", container_options=CONTAINER_OPTIONS) as container:
            streams = [
                stream for stream in container.streams.video if Disposition.attached_pic not in stream.disposition
            ]
            if not streams:
                raise InvalidImageError("no video stream")
            decoder = streams[0].codec_context
            if decoder is None:
                raise InvalidImageError("a video codec that is not supported")
            if decoder.width * decoder.height > MAX_FRAME_PIXELS:
                raise InvalidImageError(f"frames of more than {MAX_FRAME_PIXELS:,} pixels")
            yield container, streams[0]
    except av.FFmpegError as error:
        raise InvalidImageError(f"not a video, or cut off before its index was written ({error.strerror})") from error


def prepare_decoder(stream: av.VideoStream, thread_count: int, **options: str) -> VideoCodecContext:
    """Reserve memory for the decoder of `stream`, and configure it with at most `thread_count` threads."""
    decoder = stream.codec_context
    pixel_count = max(1, decoder.width * decoder.height)
    PIXEL_BUDGET.reserve(DECODER_MEMORY_FACTOR * pixel_count)
    decoder.thread_type = "AUTO"
    decoder.thread_count = max(1, min(thread_count, 2 * MAX_FRAME_PIXELS // pixel_count))
    decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS), **options}
    return decoder


def demux_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[Packet]:
    """Yield the valid packets, up to the end of the file or the first demuxing error."""
    # A transport stream marks an intact packet as corrupt wherever two recordings are joined.
    keeps_corrupt = container.format.name == "mpegts"
    try:
        for packet in container.demux(stream):
            if packet.size and (keeps_corrupt or not packet.is_corrupt):
                yield packet
    except av.FFmpegError:
        return


def decode_packets(
    decoder: VideoCodecContext, packets: Iterable[Packet]
) -> Iterator[tuple[av.VideoFrame | None, bool]]:
    """Decode `packets` and flush. Yield each frame, or None for an undecodable packet, and whether it is intact.

    No frame from a corrupt one up to the next key frame is intact.
    """
    is_corrupt = False
    for packet in chain(packets, [None]):
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            is_corrupt = True
            yield None, False
            continue
        for frame in frames:
            is_corrupt = frame.is_corrupt or (is_corrupt and not frame.key_frame)
            yield frame, not is_corrupt
    decoder.flush_buffers()
