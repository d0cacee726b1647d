"""Turns batches of JPEG files and decoded images into an encoder's input tensor, with nvJPEG on CUDA."""

import io
import warnings
from collections import defaultdict
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.io import ImageReadMode, decode_jpeg

from siftlake.arrays import Pixels
from siftlake.errors import InvalidImageError
from siftlake.media.raw_image import EXIF_TRANSFORMS
from siftlake.parallel import map_in_threads
from siftlake.ssl.device_resize import resize_images
from siftlake.ssl.jpeg_header import EncodedJpeg
from siftlake.ssl.spec import EncoderInput, EncoderSpec

# torchvision decodes one batch at a time, so a second thread resizes the previous batch meanwhile.
STREAM_COUNT = 2
SIZE_BUCKET = 640  # images whose heights and widths are in the same multiple of this are padded and resized together

warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"torchvision\.io\.image")


def decode_jpegs(files: Sequence[bytes], device: torch.device) -> list[Tensor]:
    """Return the (3, height, width) stored pixels of the JPEG `files` on `device`, or raise RuntimeError."""
    encoded = torch.frombuffer(bytearray().join(files), dtype=torch.uint8).split_with_sizes(list(map(len, files)))
    return list(decode_jpeg(list(encoded), ImageReadMode.RGB, device))


class BatchDecoder:
    """Decodes batches for the encoder `spec` on `device`. Up to `STREAM_COUNT` threads can use it at once."""

    def __init__(self, spec: EncoderSpec, device: torch.device) -> None:
        self.spec = spec
        self.device = device
        self._backend: Any = torch.get_device_module(device)
        self._idle_streams: SimpleQueue[Any] = SimpleQueue()
        for _ in range(STREAM_COUNT):
            self._idle_streams.put(self._backend.Stream())

    def has_jpeg_support(self) -> bool:
        """Return whether this build of torchvision can decode a JPEG on the device."""
        file = io.BytesIO()
        Image.new("RGB", (self.spec.size, self.spec.size)).save(file, "JPEG")
        self._backend.synchronize(self.device)
        try:
            decode_jpegs([file.getvalue()], self.device)
        except RuntimeError:
            return False
        return True

    def decode_batch(self, images: Sequence[EncoderInput]) -> Tensor:
        """Return the uint8 (n, size, size, 3) pixels of `images`, once the device has computed them.

        nvJPEG writes on a private stream, into memory that is allocated on the current one. It would overwrite a freed
        tensor that a queued kernel still reads, so each call owns a stream, which it leaves idle.
        """
        stream = self._idle_streams.get()
        try:
            with self._backend.stream(stream):
                try:
                    return self._assemble_batch(images)
                finally:
                    event = self._backend.Event()
                    event.record()
                    event.synchronize()
        finally:
            self._idle_streams.put(stream)

    def _assemble_batch(self, images: Sequence[EncoderInput]) -> Tensor:
        jpegs = {index: image for index, image in enumerate(images) if isinstance(image, EncodedJpeg)}
        arrays = {index: image for index, image in enumerate(images) if not isinstance(image, EncodedJpeg)}
        if not jpegs:
            return self._upload_images(list(arrays.values()))
        try:
            decoded = dict(zip(jpegs, decode_jpegs([jpeg.data for jpeg in jpegs.values()], self.device), strict=True))
        except RuntimeError:  # one damaged file fails its whole batch, as does a lack of memory
            arrays |= dict(zip(jpegs, map_in_threads(self._decode_on_host, jpegs.values()), strict=True))
            return self._upload_images([arrays[index] for index in range(len(images))])
        groups: dict[tuple[int, int, int], list[int]] = defaultdict(list)
        for index, jpeg in jpegs.items():
            groups[(jpeg.height - 1) // SIZE_BUCKET, (jpeg.width - 1) // SIZE_BUCKET, jpeg.orientation].append(index)
        batch = torch.empty((len(images), self.spec.size, self.spec.size, 3), dtype=torch.uint8, device=self.device)
        for (_, _, orientation), indices in groups.items():
            resized = resize_images([decoded[index] for index in indices], self.spec.size, self.spec.interpolation)
            batch[self._upload_indices(indices)] = _orient_batch(resized.permute(0, 2, 3, 1), orientation)
        if arrays:
            batch[self._upload_indices(list(arrays))] = self._upload_images(list(arrays.values()))
        return batch

    def _decode_on_host(self, jpeg: EncodedJpeg) -> Pixels:
        try:
            return self.spec.prepare(jpeg.data)
        except InvalidImageError as error:
            jpeg.error = str(error)
            return np.zeros((self.spec.size, self.spec.size, 3), np.uint8)

    def _upload_images(self, images: Sequence[Pixels]) -> Tensor:
        pixels = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        np.stack(images, out=pixels.numpy())
        return pixels.to(self.device, non_blocking=True)

    def _upload_indices(self, indices: list[int]) -> Tensor:
        return torch.tensor(indices).to(self.device, non_blocking=True)


def _orient_batch(pixels: Tensor, orientation: int) -> Tensor:
    """Apply the EXIF `orientation` to (n, size, size, 3) `pixels`. It commutes with resizing to a square."""
    if orientation == 1:
        return pixels
    swap_axes, *steps = EXIF_TRANSFORMS[orientation]
    flipped_axes = [axis for axis, step in enumerate(steps, 1) if step < 0]
    return (pixels.transpose(1, 2) if swap_axes else pixels).flip(flipped_axes)
