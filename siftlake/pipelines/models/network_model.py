"""Models whose weights are a directory in the lake."""

import json
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from siftlake.arrays import Pixels
from siftlake.devices import resolve_device
from siftlake.parallel import get_core_count, map_in_threads
from siftlake.pipelines.datasets.weight_store import fetch_verified_weights, store_weight_directory
from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.graph_store import GraphStore
from siftlake.tasks import TASK_SPECS
from siftlake.training.runtime import ModelConfig, Prediction, Size

if TYPE_CHECKING:
    from siftlake.training.inference.compiled_graph import SerialisedGraph

MIN_PIXELS_FOR_CONVERSION = 10_000_000  # of all canvases; a graph saves about 0.3 s per million, and takes 3 s to build
MAX_WORKER_BYTES = 2**30
BYTES_PER_MASK_VALUE = 20  # a thread's float32 temporaries and its queued results


@dataclass(frozen=True, kw_only=True)
class NetworkModel(Model):
    """A fine-tuned network. It has `unsaved_network` until `save_weights`, and `weights_directory` afterwards."""

    weights_directory: str | None = None  # relative to the lake
    unsaved_network: Any = None

    @classmethod
    def parse_columns(cls, row: Mapping[str, Any]) -> dict[str, Any]:
        config = msgspec.json.decode(row["card"], type=ModelConfig)
        return super().parse_columns(row) | {"config": config, "weights_directory": row["folder"]}

    def build_columns(self) -> dict[str, Any]:
        return super().build_columns() | {"folder": self.weights_directory, "card": json.dumps(asdict(self.config))}

    def save_weights(self, staging_directory: Path) -> Self:
        """Store `unsaved_network` in the lake through the new `staging_directory`, and return the stored model."""
        self.unsaved_network.save(staging_directory)
        weights_directory = store_weight_directory(self.lake, staging_directory)
        return replace(self, weights_directory=weights_directory, unsaved_network=None)

    @cached_property
    def network(self) -> Any:
        """The torch module, loaded from the lake on first use."""
        if self.unsaved_network is not None:
            return self.unsaved_network
        return self._load_network(fetch_verified_weights(self.lake, str(self.weights_directory)))

    def _load_network(self, directory: Path) -> Any:
        from siftlake.training.networks.factory import load_network

        return load_network(directory, self.config, self.architecture).to(resolve_device(self.device))

    def get_exportable_network(self) -> Any:
        return self.network

    def predict_canvases[K](self, images: Iterable[tuple[K, Pixels, Size]]) -> Iterator[tuple[K, Prediction]]:
        """On the CPU, use a compiled graph if one is cached, or if `images` are enough to repay building one."""
        if self.unsaved_network is not None or resolve_device(self.device) != "cpu":
            yield from self._predict_with_torch(images)
            return
        images = iter(images)
        min_image_count = math.ceil(MIN_PIXELS_FOR_CONVERSION / math.prod(self.config.canvas))
        if not (first_images := list(islice(images, min_image_count))):
            return
        graph = self._graph_store.load_graph()
        if not graph and len(first_images) == min_image_count:
            graph = self._graph_store.build_graph(self.network, self.config.cut_tiles(first_images[0][1])[0])
        if graph:
            thread_count = self._choose_thread_count([size for _, _, size in first_images])
            yield from self._predict_with_graph(graph, chain(first_images, images), thread_count)
        else:
            yield from self._predict_with_torch(chain(first_images, images))

    @cached_property
    def _graph_store(self) -> GraphStore:
        return GraphStore(self.lake, str(self.weights_directory), self.config)

    def _choose_thread_count(self, image_sizes: list[Size]) -> int:
        """Return one thread per core, or fewer for a few images or for masks that would exceed MAX_WORKER_BYTES."""
        thread_count = min(get_core_count(), len(image_sizes))
        if not TASK_SPECS[self.config.task].has_mask:
            return thread_count
        probability_count = len(self.config.classes) * math.prod(self.config.canvas)
        thread_bytes = BYTES_PER_MASK_VALUE * (probability_count + max(map(math.prod, image_sizes)))
        return max(1, min(thread_count, MAX_WORKER_BYTES // thread_bytes))

    def _predict_with_graph[K](
        self, graph: "SerialisedGraph", images: Iterable[tuple[K, Pixels, Size]], thread_count: int
    ) -> Iterator[tuple[K, Prediction]]:
        compiled_graph = self._graph_store.compile_graph(graph, thread_count)

        def predict_image(image: tuple[K, Pixels, Size]) -> tuple[K, Prediction]:
            key, canvas, size = image
            return key, self.config.decode_outputs(compiled_graph.compute_outputs(self.config.cut_tiles(canvas)), size)

        return map_in_threads(predict_image, images, max_threads=thread_count)

    def _predict_with_torch[K](self, images: Iterable[tuple[K, Pixels, Size]]) -> Iterator[tuple[K, Prediction]]:
        from siftlake.engine.devices import translate_memory_errors
        from siftlake.training.networks.base import run_tiled_inference

        pending: deque[tuple[K, Size]] = deque()

        def iterate_canvases() -> Iterator[Pixels]:
            for key, canvas, size in images:
                pending.append((key, size))
                yield canvas

        with translate_memory_errors("Pass --device cpu, or train with a smaller --size."):
            for outputs in run_tiled_inference(self.network, self.config, iterate_canvases()):
                key, size = pending.popleft()
                yield key, self.config.decode_outputs(outputs, size)
