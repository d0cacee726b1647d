"""Builds the int8 graph of a ViT for x86 CPUs without VNNI, from weights that `quantise_to_int8` limited in pairs.

There OpenVINO's int8 matrix product is no faster than fp32, but its 1 x 1 convolution is twice as fast. Activations are
unsigned, because the convolution halves the weights' resolution for signed ones.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from siftlake.ssl.graph_nodes import Node, create_floats, create_ints, reshape_node, slice_tokens, swap_middle_axes
from siftlake.ssl.openvino_runtime import ops
from siftlake.ssl.token_merging import merge_tokens
from siftlake.ssl.vit_graph import GELU_OFFSET, NORMALISED_RANGE, VitGraphBuilder

MERGE_DEPTH_FRACTION = 7 / 12  # earlier tokens are too distinct, and a later merge saves little
OUTPUT_TOKEN_FRACTION = 0.84
# For t = min(|x|, GELU_LIMIT), GELU(x) is within 0.0006 of relu(x) - t * polynomial(t) ** 4, which is 3 times as fast.
GELU_LIMIT = 4.0245149
GELU_COEFFICIENTS = (0.011777643, -0.050217345, -0.174106601, 0.843377068)  # highest degree first


class Avx2GraphBuilder(VitGraphBuilder):
    def __init__(self, weights: dict[str, NDArray[Any]], merges_tokens: bool) -> None:
        super().__init__(weights, use_int8=False)  # for the inherited layers
        self.merge_index = round(MERGE_DEPTH_FRACTION * self.depth) if merges_tokens else None
        self.head_dim = self.embed_dim // self.head_count

    def build_forward(self, pixels: Node, grid_size: int) -> tuple[Node, Node]:
        x, log_counts = self.embed_patches(pixels, grid_size), None
        for index in range(self.depth - 1):
            x, queries, keys = self.apply_quantised_block(x, index, log_counts)
            if index + 1 == self.merge_index:
                class_queries = swap_middle_axes(slice_tokens(queries, 0, 1))
                attention = ops.reduce_mean(_compute_attention(class_queries, keys, None), create_ints(1, 2))
                prefix_count = len(self.weights["tokens"]) - grid_size**2
                output_token_count = round(OUTPUT_TOKEN_FRACTION * grid_size**2)
                features = reshape_node(queries, 1, -1, self.embed_dim)
                x, log_counts, unmerge_tokens = merge_tokens(x, features, attention, prefix_count, output_token_count)
        return self.apply_last_block(x, log_counts), x if log_counts is None else unmerge_tokens(x)

    def apply_quantised_block(self, x: Node, index: int, log_counts: Node | None) -> tuple[Node, Node, Node]:
        """Return the block's output, its (1, tokens, heads, dim) scaled queries and (1, heads, dim, tokens) keys."""
        normalised = _quantise_unsigned(self.apply_norm(x), NORMALISED_RANGE)
        queries = self.convolve_normalised(normalised, f"{index}.q", self.head_dim**-0.5)
        queries = reshape_node(_convert_to_tokens(queries), 1, -1, self.head_count, self.head_dim)
        keys = reshape_node(self.convolve_normalised(normalised, f"{index}.k"), 1, self.head_count, self.head_dim, -1)
        values = self.split_heads(_convert_to_tokens(self.convolve_normalised(normalised, f"{index}.v")))
        attended = ops.matmul(_compute_attention(swap_middle_axes(queries), keys, log_counts), values, False, False)
        x = x + self.project_attended(reshape_node(swap_middle_axes(attended), 1, -1, self.embed_dim), f"{index}.proj")
        hidden = self.convolve_normalised(_quantise_unsigned(self.apply_norm(x), NORMALISED_RANGE), f"{index}.fc1")
        hidden = _convert_to_tokens(hidden)
        if index == 0:  # in int8, this layer lowers the cosine of a nearly uniform image to 0.9
            return x + self.apply_linear(ops.gelu(hidden, "erf"), "0.fc2"), queries, keys
        return x + self.project_hidden(hidden, f"{index}.fc2"), queries, keys

    def apply_last_block(self, x: Node, log_counts: Node | None) -> Node:
        """Return the class token. With a single query, the key and value matrices need not multiply every token."""
        prefix = f"{self.depth - 1}."
        normalised = self.apply_norm(x)
        key_matrix, value_matrix = (
            self.weights[f"{prefix}{name}.w"].reshape(self.head_count, self.head_dim, -1) for name in "kv"
        )
        queries = reshape_node(self.apply_linear(slice_tokens(normalised, 0, 1), f"{prefix}q"), self.head_count, 1, -1)
        queries = ops.matmul(queries, create_floats(key_matrix * self.head_dim**-0.5), False, False)
        scores = ops.matmul(reshape_node(queries, 1, self.head_count, -1), normalised, False, True)
        if log_counts is not None:
            scores = scores + reshape_node(log_counts, 1, 1, -1)
        pooled = reshape_node(ops.matmul(ops.softmax(scores, 2), normalised, False, False), self.head_count, 1, -1)
        attended = reshape_node(ops.matmul(pooled, create_floats(value_matrix), False, True), 1, 1, -1)
        attended = attended + create_floats(self.weights[f"{prefix}v.b"])
        x = slice_tokens(x, 0, 1) + self.apply_linear(attended, f"{prefix}proj")
        hidden = ops.gelu(self.apply_linear(self.apply_norm(x), f"{prefix}fc1"), "erf")
        return x + self.apply_linear(hidden, f"{prefix}fc2")

    def convolve_normalised(self, quantised: Node, name: str, factor: float = 1) -> Node:
        """Return `factor` times the layer's (1, channels, 1, tokens) output for `quantised` normalised tokens."""
        bias = self.weights[f"{name}.b"] - NORMALISED_RANGE * self.sum_rows(name)
        return self.convolve(quantised, name, factor) + create_floats(factor * bias[None, :, None, None])

    def project_attended(self, x: Node, name: str) -> Node:
        scale = ops.reduce_max(ops.abs(x), create_ints(2), True) + create_floats(1e-12)
        y = self.convolve(_quantise_unsigned(x * ops.power(scale, create_floats(-1)), 1), name)
        y = _convert_to_tokens(y + create_floats(-self.sum_rows(name)[None, :, None, None]))
        return y * scale + create_floats(self.weights[f"{name}.b"][None, None])

    def project_hidden(self, hidden: Node, name: str) -> Node:
        """Apply GELU and the layer `name`. GELU(x) is at most relu(x), so the scale is known before GELU runs."""
        scale = ops.relu(ops.reduce_max(hidden, create_ints(2), True)) + create_floats(GELU_OFFSET)
        scaled = (approximate_gelu(hidden) + create_floats(GELU_OFFSET)) * ops.power(scale, create_floats(-1))
        zero, one = create_floats(0), create_floats(1)
        y = self.convolve(ops.fake_quantize(scaled, zero, one, zero, one, 256), name)
        bias = self.weights[f"{name}.b"] - GELU_OFFSET * self.sum_rows(name)
        return _convert_to_tokens(y) * scale + create_floats(bias[None, None])

    def convolve(self, quantised: Node, name: str, factor: float = 1) -> Node:
        """The convolution works on channels-last memory, so the transposes around it copy nothing."""
        levels, row_scales = (self.weights[f"{name}.{key}"][..., None, None] for key in ("paired_levels", "step"))
        kernel = ops.convert(ops.constant(levels), "f32") * create_floats(factor * row_scales)
        image = ops.transpose(reshape_node(quantised, 1, 1, -1, levels.shape[1]), create_ints(0, 3, 1, 2))
        return ops.convolution(image, kernel, [1, 1], [0, 0], [0, 0], [1, 1])

    def sum_rows(self, name: str) -> NDArray[Any]:
        return np.asarray(self.weights[f"{name}.paired_levels"].sum(1) * self.weights[f"{name}.step"][:, 0])


def _compute_attention(queries: Node, keys: Node, log_counts: Node | None) -> Node:
    scores = ops.matmul(queries, keys, False, False)
    return ops.softmax(scores if log_counts is None else scores + log_counts, 3)


def _quantise_unsigned(x: Node, limit: float) -> Node:
    """Return `x + limit` in 256 levels, for `x` from `-limit` to `limit`."""
    return ops.fake_quantize(x, *map(create_floats, (-limit, limit, 0, 2 * limit)), 256)


def _convert_to_tokens(image: Node) -> Node:
    return reshape_node(ops.transpose(image, create_ints(0, 2, 3, 1)), 1, -1, image.get_output_shape(0)[1])


def approximate_gelu(x: Node) -> Node:
    magnitude = ops.minimum(ops.abs(x), create_floats(GELU_LIMIT))
    polynomial = create_floats(GELU_COEFFICIENTS[0])
    for coefficient in GELU_COEFFICIENTS[1:]:
        polynomial = polynomial * magnitude + create_floats(coefficient)
    square = polynomial * polynomial
    return ops.relu(x) - magnitude * square * square
