"""The neighbour graph row of `benchmarks.gpu`: the same function on the device and on the host's CPUs."""

import numpy as np

from benchmarks.gpu_measurement import Comparison, ThroughputMeter
from siftlake.arrays import normalise_vectors
from siftlake.devices import restrict_device
from siftlake.index.graph import MIN_TORCH_VECTORS, build_neighbour_graph
from siftlake.parallel import get_core_count, map_in_threads

VECTOR_COUNTS = {"cpu": 30_000, "cuda": 1_000_000}
DIMENSION, CLUSTER_COUNT, NEIGHBOUR_COUNT = 384, 1000, 24
CHECKED_QUERY_COUNT = 100


def create_vectors(count: int) -> np.ndarray:
    centres = np.random.default_rng(0).standard_normal((CLUSTER_COUNT, DIMENSION), np.float32)

    def create_block(index: int) -> np.ndarray:
        return normalise_vectors(centres + np.random.default_rng([1, index]).standard_normal(centres.shape, np.float32))

    vectors = np.concatenate(list(map_in_threads(create_block, range(count // CLUSTER_COUNT))))
    return vectors[np.random.default_rng(2).permutation(count)]


def compare_graphs(device: str, seconds: float) -> Comparison:
    """Each side builds one graph, including the transfers, so `seconds` is not used."""
    vectors = create_vectors(VECTOR_COUNTS[device])
    exact_rows = np.argpartition(-vectors[:CHECKED_QUERY_COUNT] @ vectors.T, NEIGHBOUR_COUNT)[:, : NEIGHBOUR_COUNT + 1]
    if device == "cuda":
        build_neighbour_graph(vectors[:MIN_TORCH_VECTORS], NEIGHBOUR_COUNT)  # loads the kernels
    measurements, recalls = [], []
    for name in (device, "cpu"):
        with restrict_device(name):
            meter = ThroughputMeter(name)
            rows = build_neighbour_graph(vectors, NEIGHBOUR_COUNT).rows
            measurements.append(meter.stop(len(vectors)))
        recalls.append((rows[:CHECKED_QUERY_COUNT, :, None] == exact_rows[:, None]).any(axis=2).mean())
    note = f"{len(vectors):,} vectors, recall {recalls[0]:.1%}; baseline: {get_core_count()} cores, {recalls[1]:.1%}"
    return Comparison("vectors/s", *measurements, "10x", note)


ROWS = {"graph": compare_graphs}
