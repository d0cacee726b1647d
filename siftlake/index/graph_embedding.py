"""Spectral coordinates in which samples are close if many short paths of the neighbour graph connect them."""

import numpy as np
from scipy.linalg import eigh
from scipy.sparse import diags_array

from siftlake.arrays import Floats, normalise_vectors
from siftlake.index.graph import build_neighbour_graph
from siftlake.index.neighbour_projection import build_symmetric_adjacency

NEIGHBOUR_COUNT = 10
MAX_COORDINATE_COUNT = 128
EDGE_DECAY = 4  # the weight of an edge falls by this exponent from distance 0 to that of the farthest neighbour
CONTINUATION_PROBABILITY = 0.99  # of the random walk, at each step


def compute_graph_coordinates(vectors: Floats) -> Floats:
    """Return (n, coordinates) unit vectors for unit `vectors`, whose products approximate label propagation's kernel.

    A linear classifier on them therefore behaves like label propagation (Zhou et al., NIPS 2003).
    """
    row_count = len(vectors)
    neighbours = build_neighbour_graph(vectors, NEIGHBOUR_COUNT)
    distances = np.maximum(1 - neighbours.similarity, 1e-6)
    weights = np.exp(-EDGE_DECAY * distances / distances[:, -1:])
    adjacency = build_symmetric_adjacency(neighbours.rows, weights)
    scaling = diags_array(adjacency.sum(axis=1) ** -0.5)
    # A dense solver, because Lanczos iteration converges slowly on the repeated eigenvalues of separate clusters.
    first_index = max(0, row_count - MAX_COORDINATE_COUNT)
    values, coordinates = eigh((scaling @ adjacency @ scaling).toarray(), subset_by_index=(first_index, row_count - 1))
    coordinates = normalise_vectors(coordinates / np.sqrt(1 - CONTINUATION_PROBABILITY * np.minimum(values, 1)))
    return normalise_vectors(coordinates - coordinates.mean(axis=0))
