"""An encoder's identity and preprocessing."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from siftlake.arrays import Pixels
from siftlake.media.image import decode_image
from siftlake.ssl.jpeg_header import EncodedJpeg, parse_baseline_jpeg

type EncoderInput = Pixels | EncodedJpeg

DEVICE_INTERPOLATIONS = ("bilinear", "bicubic")
# Limits on a JPEG that is decoded on the device, which bound the memory of a batch.
MAX_DEVICE_PIXELS = 1280 * 896
MAX_DEVICE_SIDE = 1536
MAX_DEVICE_FILE_BYTES = 2**20
DEVICE_INPUT_CHUNK_SIZE = 32  # files per task of a thread that runs `prepare_for_device`


@dataclass(frozen=True)
class EncoderSpec:
    key: str  # changes with the weights or the preprocessing; embeddings are stored under it
    size: int  # input height and width
    mean: tuple[float, ...]  # per channel, for pixel values from 0 to 1
    std: tuple[float, ...]
    interpolation: str  # the name of a Pillow resampling filter

    def prepare(self, data: bytes) -> Pixels:
        """Decode the image file `data` to the encoder's (size, size, 3) input.

        The whole image is resized without a centre crop, so that a defect at the edge affects the embedding.
        """
        image = Image.fromarray(decode_image(data, min_shorter_side=2 * self.size).rgb)
        return np.asarray(image.resize((self.size, self.size), Image.Resampling[self.interpolation.upper()]))

    def prepare_for_device(self, data: bytes) -> EncoderInput:
        """Return the image file `data` undecoded if a device can reproduce `prepare` for it, and otherwise decoded.

        The host decodes a small image, because enlarging it magnifies nvJPEG's different chroma upsampling. It also
        decodes a large one, because it does so at a reduced scale, which nvJPEG cannot.
        """
        is_candidate = len(data) <= MAX_DEVICE_FILE_BYTES and self.interpolation.lower() in DEVICE_INTERPOLATIONS
        jpeg = parse_baseline_jpeg(data) if is_candidate else None
        if jpeg and jpeg.height * jpeg.width <= MAX_DEVICE_PIXELS:
            shorter_side, longer_side = sorted((jpeg.height, jpeg.width))
            if self.size <= shorter_side < 4 * self.size and longer_side <= MAX_DEVICE_SIDE:
                return jpeg
        return self.prepare(data)
