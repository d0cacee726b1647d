"""CPU inference for a network that was converted to an OpenVINO graph. It does not import PyTorch."""

import threading
from typing import NamedTuple

import numpy as np

from siftlake.arrays import Pixels
from siftlake.parallel import get_core_count
from siftlake.ssl.openvino_runtime import runtime
from siftlake.training.runtime import Array


class SerialisedGraph(NamedTuple):
    """The bytes of OpenVINO's two model files, as uint8 arrays. The graph takes a batch of one tile."""

    topology: Array
    weights: Array


class CompiledGraph:
    """Runs `graph` in fp32 for up to `stream_count` threads at a time, which divide the cores between them."""

    def __init__(self, graph: SerialisedGraph, stream_count: int) -> None:
        self.stream_count = stream_count
        core = runtime.Core()
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",  # bf16 would round box coordinates to 1/256 of a tile
            "NUM_STREAMS": stream_count,
            "INFERENCE_NUM_THREADS": get_core_count(),
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
        }
        self._graph = graph  # the model shares the memory of its weights
        model = core.read_model(graph.topology.tobytes(), runtime.Tensor(graph.weights, shared_memory=True))
        self._compiled_model = core.compile_model(model, "CPU", settings)
        self._output_shapes = [tuple(output.shape)[1:] for output in model.outputs]
        self._thread_state = threading.local()

    def compute_outputs(self, tiles: Pixels) -> list[Array]:
        """Return the network's outputs, stacked over the uint8 (n, height, width, 3) `tiles`."""
        if not hasattr(self._thread_state, "request"):
            self._thread_state.request = self._compiled_model.create_infer_request()
        outputs = [np.empty((len(tiles), *shape), np.float32) for shape in self._output_shapes]
        for index, tile in enumerate(tiles):
            tile_outputs = self._thread_state.request.infer([tile[None]], share_outputs=True).to_tuple()
            for output, tile_output in zip(outputs, tile_outputs, strict=True):
                output[index] = tile_output[0]
        return outputs
