"""The lake's cache of networks that were converted to OpenVINO graphs."""

from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from siftlake.arrays import Pixels
from siftlake.cache_files import load_arrays, save_arrays
from siftlake.lake.store import Lake
from siftlake.pipelines.datasets.weight_store import fetch_verified_weights
from siftlake.training.runtime import Array, ModelConfig
from siftlake.version import VERSION

if TYPE_CHECKING:
    from siftlake.training.inference.compiled_graph import CompiledGraph, SerialisedGraph

GRAPH_CACHE_VERSION = 1  # increment it when the conversion, or the function that stored weights compute, changes
LIBRARIES = ("openvino", "torch", "torchvision", "timm", "transformers")


class GraphStore:
    """The graph of the network in the content-addressed `weights_directory` of `lake`, for the tiles of `config`.

    A cache file with only a key records that the network cannot be converted.
    """

    def __init__(self, lake: Lake, weights_directory: str, config: ModelConfig) -> None:
        self._lake = lake
        self._weights_directory = weights_directory
        self._config = config
        self._path = lake.root / "cache" / f"network-{Path(weights_directory).name}.npz"
        self._arrays: dict[str, Array] = {}
        self._compiled_graph: CompiledGraph | None = None

    def load_graph(self) -> "SerialisedGraph | None":
        """Return the cached graph, or None if it is missing, damaged, or from other weights or library versions."""
        if not self._arrays and (arrays := load_arrays(self._path)) and str(arrays.get("key")) == self._key:
            fetch_verified_weights(self._lake, self._weights_directory)  # the cache must not hide their loss
            self._arrays = arrays
        if not self._arrays.keys() >= {"topology", "weights"}:
            return None
        from siftlake.training.inference.compiled_graph import SerialisedGraph

        return SerialisedGraph(self._arrays["topology"], self._arrays["weights"])

    def build_graph(self, network: Any, tile: Pixels) -> "SerialisedGraph | None":
        """Convert `network`, verify it on `tile`, and cache the result. Return None if PyTorch has to run it."""
        from siftlake.engine.devices import get_fast_half_dtypes
        from siftlake.training.inference.graph_conversion import convert_network

        # PyTorch runs a transformer in bf16 where the CPU supports that, and the graph is fp32.
        if self._arrays or (network.is_transformer and get_fast_half_dtypes("cpu")):
            return None
        graph = convert_network(network, tile)
        self._arrays = {"key": np.array(self._key)} | (graph._asdict() if graph else {})
        save_arrays(self._path, self._arrays)
        return graph

    def compile_graph(self, graph: "SerialisedGraph", stream_count: int) -> "CompiledGraph":
        """Compile this store's `graph`, or reuse the last result, as a Ray worker does for each of its batches."""
        from siftlake.training.inference.compiled_graph import CompiledGraph

        if not self._compiled_graph or self._compiled_graph.stream_count != stream_count:
            self._compiled_graph = CompiledGraph(graph, stream_count)
        return self._compiled_graph

    @cached_property
    def _key(self) -> str:
        versions = [GRAPH_CACHE_VERSION, VERSION, *map(version, LIBRARIES)]
        return repr((self._weights_directory, self._config.task, tuple(self._config.tile), versions))
