"""Inference for an encoder in an ONNX file, on the CPU."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from siftlake.arrays import Floats, normalise_vectors
from siftlake.errors import SiftlakeError, get_first_line
from siftlake.media.files import hash_file
from siftlake.parallel import get_core_count
from siftlake.ssl.spec import EncoderSpec

BATCH_SIZE = 16
DEFAULT_SIZE = 224  # for a graph that accepts any size
IMAGENET_NORMALISATION = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
PROCESSOR_FILE_NAME = "preprocessor_config.json"
INPUT_DTYPES = {"tensor(uint8)": np.uint8, "tensor(float)": np.float32, "tensor(float16)": np.float16}


class OnnxEngine:
    """An `Engine` for a graph with one image input, whose channels may be first or last.

    A uint8 input gets the raw pixels. A float input is normalised as a PROCESSOR_FILE_NAME beside the file says, and
    otherwise as for ImageNet.
    """

    precisions: tuple[str, ...] = ("fp32",)
    fast_precisions: tuple[str, ...] = ()
    can_decode_jpegs = False

    def __init__(self, path: Path) -> None:
        import onnxruntime

        session_options = onnxruntime.SessionOptions()
        session_options.intra_op_num_threads, session_options.log_severity_level = get_core_count(), 4
        try:
            self._session = onnxruntime.InferenceSession(path, session_options, ["CPUExecutionProvider"])
            self._inspect_input(path)
            self._compute_vectors([np.zeros((self.spec.size, self.spec.size, 3), np.uint8)])
        except Exception as error:  # ONNX Runtime's exception types have no common base class
            raise SiftlakeError(
                f"Could not load the encoder {str(path)!r}: {get_first_line(error).rstrip('.')}. "
                "It needs one input of square RGB images, and an output with one vector for each."
            ) from error

    def embed(self, images: Iterable[Any], precision: str) -> Iterator[Floats]:
        for batch in batched(images, self._fixed_batch_size or BATCH_SIZE):
            yield from self._compute_vectors(list(batch))

    def _inspect_input(self, path: Path) -> None:
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in INPUT_DTYPES:
            raise ValueError("its inputs are " + ", ".join(f"{entry.type} {entry.shape}" for entry in inputs))
        self._input = inputs[0]
        batch_size, *image_shape = (side if isinstance(side, int) else None for side in self._input.shape)
        self._fixed_batch_size, self._has_channels_last = batch_size, image_shape[2] == 3
        size = image_shape[1] or DEFAULT_SIZE
        processor_path = path.with_name(PROCESSOR_FILE_NAME)
        processor = IMAGENET_NORMALISATION | (
            json.loads(processor_path.read_bytes()) if processor_path.exists() else {}
        )
        preprocessing = (size, tuple(processor["image_mean"]), tuple(processor["image_std"]), "bicubic")
        # Large graphs keep their weights in files such as model.onnx.data.
        files = sorted(file for file in path.parent.iterdir() if file.name.startswith(path.name))
        digest = hashlib.sha256(repr(([hash_file(str(file)) for file in files], preprocessing)).encode()).hexdigest()
        self.spec = EncoderSpec(f"onnx-{size}px-{digest[:8]}", *preprocessing)

    def _compute_vectors(self, images: list[Any]) -> Floats:
        """Use the first output with one vector per image, or else the mean over the first output's positions."""
        pixels = np.stack(images + images[-1:] * ((self._fixed_batch_size or len(images)) - len(images)))
        dtype = INPUT_DTYPES[self._input.type]
        if dtype is not np.uint8:
            mean, std = np.array([self.spec.mean, self.spec.std], np.float32)
            pixels = ((pixels / np.float32(255) - mean) / std).astype(dtype)
        outputs = self._session.run(
            None, {self._input.name: pixels if self._has_channels_last else pixels.transpose(0, 3, 1, 2)}
        )
        features = next((output for output in outputs if output.ndim == 2), outputs[0])
        position_axes = {2: (), 3: (1,), 4: (2, 3)}[features.ndim]
        return normalise_vectors(features.astype(np.float32).mean(axis=position_axes)[: len(images)])
