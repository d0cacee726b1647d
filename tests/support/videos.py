"""Small videos whose frames encode their own index."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

WIDTH, HEIGHT, BIT_COUNT = 160, 96, 10


def create_numbered_frame(number):
    """Return a frame with `number` in binary along the top, a red block at the bottom left, and a moving gradient."""
    rgb = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    rgb[:] = ((np.arange(WIDTH) + number) % 128 + 64)[:, None]
    for bit in range(BIT_COUNT):
        rgb[:32, 16 * bit : 16 * bit + 16] = 235 if number >> bit & 1 else 20
    rgb[64:, :32] = (200, 30, 30)
    return rgb


def read_frame_number(image):
    rgb = image if isinstance(image, np.ndarray) else np.asarray(Image.open(image))
    return sum(int(rgb[16, 16 * bit + 8].mean() > 128) << bit for bit in range(BIT_COUNT))


def write_video(
    path,
    frames=30,
    *,
    rate=10,
    timestamps=None,
    codec="libx264",
    options=None,
    muxer_options=None,
    configure_stream=None,
):
    """Encode `frames`, a count of numbered frames or a list of RGB arrays, with `timestamps` in milliseconds.

    `options` go to the codec and `muxer_options` to the container. `configure_stream` runs before encoding.
    """
    images = [create_numbered_frame(number) for number in range(frames)] if isinstance(frames, int) else frames
    default_options = {"g": "12", "bf": "3", "x264-params": "b-adapt=0:scenecut=0"} if codec == "libx264" else {}
    time_base = Fraction(1, 1000) if timestamps else 1 / Fraction(rate)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=muxer_options or {}) as container:
        stream = container.add_stream(codec, rate, options=default_options | (options or {}))
        stream.cctx.height, stream.cctx.width = images[0].shape[:2]
        stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.time_base = stream.cctx.time_base = time_base
        if configure_stream:
            configure_stream(stream)
        for index, rgb in enumerate(images):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")
            frame = frame.reformat(
                format=stream.cctx.pix_fmt, dst_colorspace="ITU709" if stream.cctx.colorspace == 1 else None
            )
            frame.pts, frame.time_base = timestamps[index] if timestamps else index, time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
