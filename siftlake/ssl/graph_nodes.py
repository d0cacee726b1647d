"""Short constructors for the OpenVINO nodes that the ViT graphs share."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from siftlake.ssl.openvino_runtime import ops

type Node = Any


def reshape_node(x: Node, *shape: int) -> Node:
    return ops.reshape(x, create_ints(*shape), False)


def swap_middle_axes(x: Node) -> Node:
    return ops.transpose(x, create_ints(0, 2, 1, 3))


def slice_tokens(x: Node, start: int, stop: int) -> Node:
    return ops.slice(x, create_ints(start), create_ints(stop), create_ints(1), create_ints(1))


def create_floats(values: ArrayLike) -> Node:
    return ops.constant(np.array(values, dtype=np.float32, order="C"))


def create_ints(*values: int) -> Node:
    return ops.constant(np.array(values, dtype=np.int64))
