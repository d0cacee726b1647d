"""Inference for any timm model in PyTorch, with half precision on CUDA and bf16 on CPUs that support it."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import batched, chain
from typing import Any

import torch
from torch import Tensor

from siftlake.arrays import Floats, normalise_vectors
from siftlake.engine.devices import get_fast_half_dtypes
from siftlake.parallel import map_in_threads
from siftlake.ssl.cuda_graph import Forward, capture_forward
from siftlake.ssl.device_decoding import STREAM_COUNT, BatchDecoder
from siftlake.ssl.spec import EncoderInput, EncoderSpec
from siftlake.ssl.torch_feature_maps import create_feature_map_models

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
CPU_BATCH_SIZE = 16
MAX_CUDA_BATCH_SIZE = 256
DEVICE_BYTES_PER_BATCH_PIXEL = 2500  # a batch of 256 at 224 px needs a GPU of 32 GB
QUEUED_BATCH_COUNT = 3  # the device works on these while the host consumes earlier results


class TorchEngine:
    """A `FeatureMapEngine` that runs `model` on `device`, with one copy of the weights for each precision in use."""

    def __init__(self, model: Any, spec: EncoderSpec, device: str) -> None:
        self.spec = spec
        self._mean, self._std = 255 * torch.tensor([spec.mean, spec.std], dtype=torch.float32, device=device)
        self.device = self._mean.device  # with its index, because the current device is per thread
        self._models = {"fp32": model.to(self.device, memory_format=torch.channels_last)}
        self._captured_forwards: dict[str, Forward] = {}
        self.precisions = tuple(DTYPES)
        fast_dtypes = get_fast_half_dtypes(self.device.type)
        self.fast_precisions = tuple(name for name, dtype in DTYPES.items() if dtype in fast_dtypes)
        self.batch_size = _choose_batch_size(self.device, spec.size)
        self.decoder = BatchDecoder(spec, self.device)
        self.can_decode_jpegs = self.device.type == "cuda" and self.decoder.has_jpeg_support()

    def embed(self, images: Iterable[EncoderInput], precision: str) -> Iterator[Floats]:
        """Yield one unit vector per image. Later batches are decoded and computed while the caller consumes them."""
        for features in self._compute_features(images, precision):
            yield from normalise_vectors(features)

    def get_crop_size(self) -> int:
        return self._feature_map_engines[1].spec.size if self._feature_map_engines else 0

    def compute_feature_maps(
        self, images: Iterable[EncoderInput], precision: str, *, are_crops: bool = False
    ) -> Iterator[tuple[Floats, Floats]]:
        engine = self._feature_map_engines[are_crops]
        for features in engine._compute_features(images, precision):
            yield from map(engine._models["fp32"].split_output, features)

    @cached_property
    def _feature_map_engines(self) -> list["TorchEngine"]:
        """The engines for whole images and for crops; empty if the model does not provide feature maps."""
        models = create_feature_map_models(self._models["fp32"], self.spec.size, self.device)
        return [TorchEngine(model, replace(self.spec, size=model.size), str(self.device)) for model in models]

    def _compute_features(self, images: Iterable[EncoderInput], precision: str) -> Iterator[Floats]:
        """Yield the model's output for each batch of `images`."""
        batches = batched(images, self.batch_size)
        if not (first_batch := next(batches, None)):
            return
        # A capture fails if another thread synchronises the device, so it precedes the decoding threads.
        forward = self.get_forward(precision, first_batch)
        queued: deque[tuple[Any, Tensor]] = deque()
        for pixels in map_in_threads(self.decoder.decode_batch, chain([first_batch], batches), 1, STREAM_COUNT):
            if pixels.is_cuda:  # so that the decoder reuses this memory only after the model has read it
                pixels.record_stream(torch.cuda.current_stream())
            features = forward(pixels).to("cpu", non_blocking=True)
            event = torch.get_device_module(self.device).Event()
            event.record()
            queued.append((event, features))
            if len(queued) > QUEUED_BATCH_COUNT:
                yield _wait_for_features(*queued.popleft())
        for event, features in queued:
            yield _wait_for_features(event, features)

    def get_forward(self, precision: str, batch: Sequence[EncoderInput]) -> Forward:
        """Return a function from uint8 (n, height, width, 3) pixels to features, for a stream that starts with `batch`.

        It is a CUDA graph if `batch` is full and has the encoder's input size.
        """
        if precision not in self._models:
            self._models[precision] = copy.deepcopy(self._models["fp32"]).to(DTYPES[precision])
        forward = partial(_run_model, self._models[precision], DTYPES[precision], self._mean, self._std)
        shape = (self.spec.size, self.spec.size, 3)
        if len(batch) < self.batch_size or getattr(batch[0], "shape", shape) != shape:
            return forward
        if precision not in self._captured_forwards:
            inputs = torch.zeros((self.batch_size, *shape), dtype=torch.uint8, device=self.device)
            self._captured_forwards[precision] = capture_forward(forward, inputs)
        return self._captured_forwards[precision]


@torch.no_grad()
def _run_model(model: Any, dtype: torch.dtype, mean: Tensor, std: Tensor, pixels: Tensor) -> Tensor:
    features: Tensor = model((pixels - mean).div_(std).permute(0, 3, 1, 2).to(dtype))
    return features.float()


def _wait_for_features(event: Any, features: Tensor) -> Floats:
    event.synchronize()
    return features.numpy()


def _choose_batch_size(device: torch.device, input_size: int) -> int:
    if device.type != "cuda":
        return CPU_BATCH_SIZE
    memory_bytes = torch.cuda.get_device_properties(device).total_memory
    return int(min(MAX_CUDA_BATCH_SIZE, max(8, memory_bytes // (DEVICE_BYTES_PER_BATCH_PIXEL * input_size**2))))
