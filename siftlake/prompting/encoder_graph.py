"""Builds the OpenVINO graph of SAM 2's image encoder, Hiera with its feature pyramid, for one input size.

It is built from the weights of the transformers model, because exporting that model takes far longer than encoding an
image. Tensors are (1, height, width, channels).
"""

from typing import Any

import numpy as np
import torch

from siftlake.prompting.schema import Size
from siftlake.ssl.graph_nodes import Node, create_floats, create_ints, reshape_node, swap_middle_axes
from siftlake.ssl.openvino_runtime import ops, runtime
from siftlake.ssl.vit_avx2_graph import approximate_gelu


@torch.no_grad()
def build_encoder_graph(model: Any, input_size: Size) -> Any:
    """Return a model from normalised (1, height, width, 3) pixels to the feature maps that the mask decoder takes."""
    backbone = model.vision_encoder.backbone
    pixels = ops.parameter([1, input_size[1], input_size[0], 3], np.float32)
    patches = backbone.patch_embed.projection
    kernel, padding = create_floats(patches.weight.numpy()), patches.padding
    x = _to_channels_last(ops.convolution(_to_channels_first(pixels), kernel, patches.stride, padding, padding, [1, 1]))
    x = x + create_floats((backbone._get_pos_embed(_get_shape(x)[1:3]) + patches.bias).numpy())
    stages = []
    for index, block in enumerate(backbone.blocks):
        x = _apply_block(x, block)
        if index in backbone.stage_ends:
            stages.append(x)
    return runtime.Model(_apply_neck(stages, model.vision_encoder.neck, model.mask_decoder), [pixels])


def _apply_block(x: Node, block: Any) -> Node:
    normalised = _apply_norm(x, block.layer_norm1)
    if block.dim != block.dim_out:
        x = _pool(_apply_linear(normalised, block.proj), block.query_stride)
    x = x + _apply_linear(_attend(normalised, block), block.attn.proj)
    hidden = approximate_gelu(_apply_linear(_apply_norm(x, block.layer_norm2), block.mlp.proj_in))
    return x + _apply_linear(hidden, block.mlp.proj_out)


def _attend(x: Node, block: Any) -> Node:
    """Attend within the block's windows, or over the whole of `x`. A `query_stride` reduces the resolution."""
    _, height, width, _ = _get_shape(x)
    window_height, window_width = (block.window_size,) * 2 if block.window_size else (height, width)
    rows, columns = -(-height // window_height), -(-width // window_width)
    padding = create_ints(0, rows * window_height - height, columns * window_width - width, 0)
    x = ops.pad(x, create_ints(0, 0, 0, 0), padding, "constant")
    x = reshape_node(
        swap_middle_axes(reshape_node(x, rows, window_height, columns, -1)), 1, -1, window_width, block.dim
    )
    qkv, head_count = block.attn.qkv, block.attn.num_attention_heads
    queries, keys, values = (
        _project(x, weight, bias) for weight, bias in zip(qkv.weight.chunk(3), qkv.bias.chunk(3), strict=True)
    )
    heads = (
        swap_middle_axes(reshape_node(tokens, rows * columns, -1, head_count, block.dim_out // head_count))
        for tokens in (_pool(queries, block.query_stride), keys, values)
    )
    attended = swap_middle_axes(ops.scaled_dot_product_attention(*heads))
    stride = block.query_stride[0] if block.query_stride else 1
    attended = swap_middle_axes(reshape_node(attended, rows, columns, window_height // stride, -1))
    attended = reshape_node(attended, 1, rows * window_height // stride, -1, block.dim_out)
    return ops.slice(
        attended, create_ints(0, 0, 0), create_ints(1, height // stride, width // stride), create_ints(1, 1, 1)
    )


def _apply_neck(stages: list[Node], neck: Any, decoder: Any) -> list[Node]:
    """Return the three finest levels. The first two also pass through the decoder's own projections."""
    levels: list[Node] = []
    for index, convolution in zip(reversed(range(len(stages))), neck.convs, strict=True):
        level = _apply_linear(stages[index], convolution)
        if levels and index in neck.fpn_top_down_levels:
            _, height, width, channels = _get_shape(levels[0])
            coarse = reshape_node(levels[0], height, 1, width, 1, channels)
            level = reshape_node(reshape_node(level, height, 2, width, 2, channels) + coarse, *_get_shape(level))
        levels.insert(0, level)
    return [_apply_linear(levels[0], decoder.conv_s0), _apply_linear(levels[1], decoder.conv_s1), levels[2]]


def _apply_norm(x: Node, norm: Any) -> Node:
    _, height, width, channels = _get_shape(x)
    normalised = ops.mvn(reshape_node(x, 1, -1, channels), create_ints(2), True, norm.eps, "inside_sqrt")
    normalised = normalised * create_floats(norm.weight.numpy()) + create_floats(norm.bias.numpy())
    return reshape_node(normalised, 1, height, width, channels)


def _apply_linear(x: Node, layer: Any) -> Node:
    """Apply a linear layer or a 1 x 1 convolution."""
    return _project(x, layer.weight.flatten(1), layer.bias)


def _project(x: Node, weight: torch.Tensor, bias: torch.Tensor) -> Node:
    return ops.matmul(x, create_floats(weight.numpy()), False, True) + create_floats(bias.numpy()[None, None, None])


def _pool(x: Node, stride: Any) -> Node:
    if not stride:
        return x
    return _to_channels_last(ops.max_pool(_to_channels_first(x), stride, [1, 1], [0, 0], [0, 0], stride).output(0))


def _to_channels_first(x: Node) -> Node:
    return ops.transpose(x, create_ints(0, 3, 1, 2))


def _to_channels_last(x: Node) -> Node:
    return ops.transpose(x, create_ints(0, 2, 3, 1))


def _get_shape(x: Node) -> list[int]:
    return list(x.get_output_shape(0))
