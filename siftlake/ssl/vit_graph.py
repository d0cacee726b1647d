"""Builds the OpenVINO graph of a ViT from the weights that `vit_weights` and `vit_quantisation` produce.

The graph takes one image at a time, and every int8 scale is either fixed or per token, so an embedding does not depend
on other images.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from siftlake.ssl.graph_nodes import Node, create_floats, create_ints, reshape_node, slice_tokens, swap_middle_axes
from siftlake.ssl.openvino_runtime import ops, runtime

# x -> (quantised, scale, shift), where `quantised` has 256 levels and quantised * scale approximates x + shift
type Quantiser = Callable[[Node], tuple[Node, Node | None, float]]

NORMALISED_RANGE = 4.5  # the int8 range for a rotated, normalised token, in standard deviations
GELU_OFFSET = 0.17  # makes the output of GELU non-negative


def build_saturation_graph() -> Any:
    """Return a model that sums 64 products of the largest int8 values, scaled to 64. It saturates without VNNI."""
    x = ops.parameter([1, 64], np.float32)
    ones = ops.convert(ops.constant(np.full((64, 64), 127, np.int8)), "f32") * create_floats(np.full((64, 1), 1 / 127))
    return runtime.Model([ops.matmul(_fake_quantise(x, 0, 1), ones, False, True)], [x])


def resample_position_embeddings(tokens: NDArray[Any], grid_size: int, new_grid_size: int) -> NDArray[Any]:
    """Return `weights["tokens"]` for another input size. Like timm, this is antialiased bicubic interpolation."""
    identity = Image.fromarray(np.eye(grid_size, dtype=np.float32))
    matrix = np.asarray(identity.resize((grid_size, new_grid_size), Image.Resampling.BICUBIC))
    prefix_tokens, position_embeddings = np.split(tokens, [-(grid_size**2)])
    return np.concatenate([prefix_tokens, np.kron(matrix, matrix) @ position_embeddings])


class VitGraphBuilder:
    def __init__(self, weights: dict[str, NDArray[Any]], use_int8: bool) -> None:
        self.weights = weights
        self.use_int8 = use_int8
        self.depth, self.head_count, self.patch_size = weights["shape"].tolist()
        self.embed_dim = weights["tokens"].shape[1]

    def build_model(self, size: int, *, outputs_feature_map: bool = False) -> Any:
        """Return a model from uint8 (size, size, 3) pixels to the (1, 1, embed_dim) class token.

        With `outputs_feature_map`, a second output has the (rows, columns, embed_dim) patch tokens that enter the last
        block. That block updates only the class token.
        """
        pixels = ops.parameter([size, size, 3], np.uint8)
        grid_size = size // self.patch_size
        class_token, tokens = self.build_forward(pixels, grid_size)
        outputs = [self.apply_linear(self.apply_norm(class_token), "out")]
        if outputs_feature_map:
            token_count = len(self.weights["tokens"])
            patches = self.apply_norm(slice_tokens(tokens, token_count - grid_size**2, token_count))
            outputs.append(reshape_node(self.apply_linear(patches, "out"), grid_size, grid_size, -1))
        return runtime.Model(outputs, [pixels])

    def build_forward(self, pixels: Node, grid_size: int) -> tuple[Node, Node]:
        """Return the class token that leaves the last block, and all the tokens that enter it."""
        x = self.embed_patches(pixels, grid_size)
        for index in range(self.depth - 1):
            x = self.apply_block(x, index)
        return self.apply_block(x, self.depth - 1), x

    def embed_patches(self, pixels: Node, grid_size: int) -> Node:
        side = grid_size * self.patch_size
        x = ops.slice(pixels, create_ints(0, 0), create_ints(side, side), create_ints(1, 1))
        x = swap_middle_axes(reshape_node(x, grid_size, self.patch_size, grid_size, self.patch_size * 3))
        x = ops.convert(reshape_node(x, 1, grid_size * grid_size, -1), "f32") - create_floats(128)
        prefix_tokens, position_embeddings = np.split(self.weights["tokens"][None], [-grid_size * grid_size], axis=1)
        x = ops.matmul(x, create_floats(self.weights["patch.w"]), False, True) + create_floats(position_embeddings)
        return ops.concat([create_floats(prefix_tokens), x], 1)

    def apply_block(self, x: Node, index: int) -> Node:
        normalised = queries = self.apply_norm(x)
        quantisers: dict[str, Quantiser] = {"k": _quantise_normalised, "v": _quantise_normalised}
        if index == self.depth - 1:  # only the class token is needed from the last block, and it is cheap in float
            x, queries = slice_tokens(x, 0, 1), slice_tokens(normalised, 0, 1)
        else:
            quantisers |= {
                "q": _quantise_normalised,
                "proj": _quantise_symmetric,
                "fc1": _quantise_normalised,
                "fc2": _quantise_gelu_output,
            }

        def apply_layer(name: str, inputs: Node) -> Node:
            return self.apply_linear(inputs, f"{index}.{name}", quantisers.get(name))

        attended = ops.scaled_dot_product_attention(
            self.split_heads(apply_layer("q", queries)),
            self.split_heads(apply_layer("k", normalised)),
            self.split_heads(apply_layer("v", normalised)),
        )
        attended = reshape_node(swap_middle_axes(attended), 1, -1, self.embed_dim)
        x = x + apply_layer("proj", attended)
        hidden = ops.gelu(apply_layer("fc1", self.apply_norm(x)), "erf")
        return x + apply_layer("fc2", hidden)

    def apply_norm(self, x: Node) -> Node:
        return ops.mvn(x, create_ints(2), True, float(self.weights["eps"]), "inside_sqrt")

    def split_heads(self, x: Node) -> Node:
        return swap_middle_axes(reshape_node(x, 1, -1, self.head_count, self.embed_dim // self.head_count))

    def apply_linear(self, x: Node, name: str, quantise: Quantiser | None = None) -> Node:
        matrix, bias = self.weights[f"{name}.w"], self.weights[f"{name}.b"]
        if quantise is None or not self.use_int8 or f"{name}.levels" not in self.weights:
            return ops.matmul(x, create_floats(matrix), False, True) + create_floats(bias[None, None])
        int8_matrix, row_scales = self.weights[f"{name}.levels"], self.weights[f"{name}.step"]
        quantised, scale, shift = quantise(x)
        dequantised_matrix = ops.convert(ops.constant(int8_matrix), "f32") * create_floats(row_scales)
        y = ops.matmul(quantised, dequantised_matrix, False, True)
        bias = bias - shift * int8_matrix.sum(1) * row_scales[:, 0]
        return (y if scale is None else y * scale) + create_floats(bias[None, None])


def _quantise_normalised(x: Node) -> tuple[Node, None, float]:
    return _fake_quantise(x, -NORMALISED_RANGE, NORMALISED_RANGE * 127 / 128), None, 0.0


def _quantise_symmetric(x: Node) -> tuple[Node, Node, float]:
    scale = ops.reduce_max(ops.abs(x), create_ints(2), True) + create_floats(1e-12)
    return _fake_quantise(x * ops.power(scale, create_floats(-1)), -128 / 127, 1), scale, 0.0


def _quantise_gelu_output(x: Node) -> tuple[Node, Node, float]:
    scale = ops.reduce_max(x, create_ints(2), True) + create_floats(GELU_OFFSET)
    scaled = (x + create_floats(GELU_OFFSET)) * ops.power(scale, create_floats(-1))
    return _fake_quantise(scaled, 0, 1), scale, GELU_OFFSET


def _fake_quantise(x: Node, low: float, high: float) -> Node:
    return ops.fake_quantize(x, create_floats(low), create_floats(high), create_floats(low), create_floats(high), 256)
