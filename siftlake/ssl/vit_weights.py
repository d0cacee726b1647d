"""Rewrites a ViT's weights so that int8 quantisation preserves its output.

A few outlier channels dominate a ViT's residual stream, so 8-bit quantisation leaves no resolution for the others.
Rotating the stream distributes the outliers over all channels, so each normalised token is approximately Gaussian
and one fixed scale fits every image (as in QuaRot, arXiv 2404.00456). The rotation folds into the weights, as do
the norms' gains, the layer scales and the pixel normalisation. In exact arithmetic the function is unchanged,
and nothing here depends on data.
"""

from typing import Any

import numpy as np
import timm
import torch
from numpy.typing import NDArray

from siftlake.ssl.spec import EncoderSpec

type Weights = dict[str, NDArray[Any]]

BLOCK_LAYERS = {"norm1", "attn.qkv", "attn.proj", "ls1", "norm2", "mlp.fc1", "mlp.fc2", "ls2"}
OUTER_LAYERS = {"", "patch_embed.proj", "norm"}


def is_plain_vit(model: Any) -> bool:
    """Return whether `model` is a class-token ViT with only the layers that `fold_weights` supports."""
    if type(model) is not timm.models.VisionTransformer or not isinstance(model.norm, torch.nn.LayerNorm):
        return False
    if model.global_pool != "token" or model.pos_embed is None:
        return False
    layers = {name.rpartition(".")[0] for name in model.state_dict()}
    block_layers = {layer.split(".", 2)[2] for layer in layers if layer.startswith("blocks.")}
    outer_layers = {layer for layer in layers if not layer.startswith("blocks.")}
    return block_layers <= BLOCK_LAYERS and outer_layers == OUTER_LAYERS and {"norm1", "mlp.fc2"} <= block_layers


@torch.inference_mode()
def fold_weights(model: Any, spec: EncoderSpec) -> Weights:
    """Return the rotated (out, in) matrices `<layer>.w` and biases `<layer>.b` of `model`, for `VitGraphBuilder`."""
    rotation = create_fixed_rotation(model.embed_dim)
    patch_projection = model.patch_embed.proj
    pixel_scale = torch.tensor(spec.std).view(1, 3, 1, 1) * 255
    mid_grey = (128 - torch.tensor(spec.mean).view(1, 3, 1, 1) * 255) / pixel_scale
    tokens = _compute_input_tokens(model, mid_grey.expand(1, 3, spec.size, spec.size))
    pixel_weights = (patch_projection.weight / pixel_scale).permute(0, 2, 3, 1).flatten(1)
    weights = {
        "patch.w": rotation @ pixel_weights,  # applied to pixel values minus 128
        "tokens": tokens @ rotation.T,
        "out.w": rotation.T * model.norm.weight[:, None],
        "out.b": model.norm.bias,
        "shape": torch.tensor([len(model.blocks), model.blocks[0].attn.num_heads, patch_projection.kernel_size[0]]),
        "eps": torch.tensor(model.norm.eps),
    }
    for index, block in enumerate(model.blocks):
        qkv_matrix, qkv_bias = _fold_input_layer(block.norm1, block.attn.qkv, rotation)
        layers = dict(zip("qkv", zip(qkv_matrix.chunk(3), qkv_bias.chunk(3), strict=True), strict=True))
        layers["proj"] = _fold_output_layer(block.attn.proj, block.ls1, rotation)
        layers["fc1"] = _fold_input_layer(block.norm2, block.mlp.fc1, rotation)
        layers["fc2"] = _fold_output_layer(block.mlp.fc2, block.ls2, rotation)
        for name, (matrix, bias) in layers.items():
            weights |= {f"{index}.{name}.w": matrix, f"{index}.{name}.b": bias}
    return {name: tensor.detach().contiguous().numpy() for name, tensor in weights.items()}


def create_fixed_rotation(dim: int) -> torch.Tensor:
    """Return a constant (dim, dim) rotation that preserves the all-ones vector, so it commutes with LayerNorm."""
    gaussian_matrices = np.random.default_rng(0).standard_normal((2, dim, dim))
    gaussian_matrices[:, :, 0] = 1
    first, second = np.linalg.qr(gaussian_matrices).Q
    return torch.from_numpy(first @ second.T).float()


def _compute_input_tokens(model: Any, image: torch.Tensor) -> torch.Tensor:
    """Return the (tokens, dim) input of the first block for the (1, 3, size, size) `image`."""
    block_inputs: list[torch.Tensor] = []
    with model.blocks[0].register_forward_pre_hook(lambda _, inputs: block_inputs.append(inputs[0])):
        model(image)
    return block_inputs[0][0]


def _get_bias(layer: Any) -> torch.Tensor:
    return torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias


def _fold_input_layer(norm: Any, linear: Any, rotation: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Fold `norm` and `rotation` into a `linear` layer that reads the residual stream."""
    return (linear.weight * norm.weight) @ rotation.T, _get_bias(linear) + linear.weight @ norm.bias


def _fold_output_layer(linear: Any, layer_scale: Any, rotation: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Fold `layer_scale` and `rotation` into a `linear` layer that adds to the residual stream."""
    scaled_rotation = rotation * getattr(layer_scale, "gamma", 1.0)
    return scaled_rotation @ linear.weight, scaled_rotation @ _get_bias(linear)
