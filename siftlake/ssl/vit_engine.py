"""CPU inference for plain ViTs in OpenVINO, with one image per core at a time."""

import platform
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from siftlake.arrays import Floats, normalise_vectors
from siftlake.parallel import get_core_count, map_in_threads
from siftlake.ssl.feature_maps import CROP_GRID_SIZE
from siftlake.ssl.openvino_runtime import runtime
from siftlake.ssl.spec import EncoderInput, EncoderSpec
from siftlake.ssl.vit_avx2_graph import Avx2GraphBuilder
from siftlake.ssl.vit_graph import VitGraphBuilder, build_saturation_graph, resample_position_embeddings


class VitEngine:
    """A `FeatureMapEngine` for the `weights` from `fold_weights` and `quantise_to_int8`."""

    can_decode_jpegs = False

    def __init__(self, weights: dict[str, NDArray[Any]], spec: EncoderSpec) -> None:
        self.weights = weights
        self.spec = spec
        self._core = runtime.Core()
        self._patch_size = int(weights["shape"][2])
        self._compiled_models: dict[tuple[str, int, bool], Any] = {}
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        self.has_saturating_int8 = is_x86 and self._detect_saturation()
        is_supported = {
            "int8-merged": self.has_saturating_int8,
            "int8": is_x86,
            "bf16": "BF16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"),
        }
        self.fast_precisions = tuple(precision for precision in is_supported if is_supported[precision])
        self.precisions = (*self.fast_precisions, "fp32")

    def embed(self, images: Iterable[EncoderInput], precision: str) -> Iterator[Floats]:
        return (vector for vector, *_ in self._run_model(images, precision, self.spec.size, False))

    def get_crop_size(self) -> int:
        return min(self.spec.size, CROP_GRID_SIZE * self._patch_size)

    def compute_feature_maps(
        self, images: Iterable[EncoderInput], precision: str, *, are_crops: bool = False
    ) -> Iterator[tuple[Floats, Floats]]:
        if are_crops:  # a crop has too few tokens to merge
            return self._run_model(images, precision.removesuffix("-merged"), self.get_crop_size(), True)
        return self._run_model(images, precision, self.spec.size, True)

    def has_int8_weights(self) -> bool:
        """Return whether `weights` were quantised for this kind of CPU. A cache can be shared with another kind."""
        return any(name.endswith(".paired_levels") for name in self.weights) == self.has_saturating_int8

    def _detect_saturation(self) -> bool:
        """Return whether int8 dot products saturate, as they do on an x86 CPU without VNNI."""
        sums = self._core.compile_model(build_saturation_graph(), "CPU")([np.ones((1, 64), np.float32)])[0]
        return bool(sums.min() <= 63)

    def _run_model(
        self, images: Iterable[EncoderInput], precision: str, size: int, outputs_feature_map: bool
    ) -> Iterator[Any]:
        """Yield for each image a tuple of its unit vector and, if `outputs_feature_map`, its feature map."""
        variant = precision, size, outputs_feature_map
        if variant not in self._compiled_models:
            self._compiled_models[variant] = self._compile_model(*variant)
        thread_state = threading.local()

        def run_image(image: EncoderInput) -> tuple[Floats, ...]:
            if not hasattr(thread_state, "request"):
                thread_state.request = self._compiled_models[variant].create_infer_request()
            class_token, *feature_maps = thread_state.request.infer([image]).to_tuple()
            return normalise_vectors(class_token.ravel()), *feature_maps

        return map_in_threads(run_image, images)

    def _compile_model(self, precision: str, size: int, outputs_feature_map: bool) -> Any:
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if precision != "fp32" and "bf16" in self.fast_precisions else "f32",
            "NUM_STREAMS": get_core_count(),
            "INFERENCE_NUM_THREADS": get_core_count(),
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
        }
        weights = self.weights
        if size != self.spec.size:
            grid_sizes = self.spec.size // self._patch_size, size // self._patch_size
            weights = weights | {"tokens": resample_position_embeddings(weights["tokens"], *grid_sizes)}
        if precision.startswith("int8") and self.has_saturating_int8:
            builder: VitGraphBuilder = Avx2GraphBuilder(weights, merges_tokens=precision == "int8-merged")
        else:
            builder = VitGraphBuilder(weights, use_int8=precision == "int8")
        model = builder.build_model(size, outputs_feature_map=outputs_feature_map)
        return self._core.compile_model(model, "CPU", settings)
