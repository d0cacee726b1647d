"""Quantises a folded ViT's matrices to int8 with minimal output error (GPTQ, arXiv 2210.17323).

The input statistics of each layer are calibrated on synthetic images, never on the user's, so that an embedding does
not depend on the other images in a data set.
"""

from typing import Any

import cv2
import numpy as np
import torch

from siftlake.arrays import Pixels
from siftlake.ssl.spec import EncoderSpec
from siftlake.ssl.vit_weights import Weights, create_fixed_rotation

CALIBRATION_IMAGE_COUNT = 24
DAMPING = 0.05  # relative to the inputs' mean energy; real images activate directions that synthetic ones do not
COLUMN_BLOCK_SIZE = 64
# Without VNNI, the products of two adjacent weights with uint8 inputs are added in 16 bits, with saturation. Limiting a
# pair's sum keeps more resolution than 7-bit weights. At this limit, saturation needs two inputs that average over 227.
MAX_PAIR_SUM = 144


@torch.inference_mode()
def quantise_to_int8(model: Any, spec: EncoderSpec, weights: Weights, limits_pairs: bool) -> Weights:
    """Return `<layer>.levels`, the int8 matrix, and `<layer>.step`, its row scales, for the folded `weights`.

    The first block stays in float: its inputs are raw patches, where quantisation distorts unusual images the most.
    With `limits_pairs`, every block is quantised, and the matrix is `<layer>.paired_levels`; see `MAX_PAIR_SUM`.
    """
    first_index, matrix_key = (0, "paired_levels") if limits_pairs else (1, "levels")
    moments = _compute_input_moments(model, spec, model.blocks[first_index:])
    rotation = create_fixed_rotation(model.embed_dim)
    quantised: Weights = {}
    for index, block in enumerate(model.blocks[first_index:], first_index):
        for names, moment in (
            (("q", "k", "v"), rotation @ moments[block.norm1] @ rotation.T),
            (("proj",), moments[block.attn.proj]),
            (("fc1",), rotation @ moments[block.norm2] @ rotation.T),
            (("fc2",), moments[block.mlp.fc2]),
        ):
            matrix = torch.cat([torch.from_numpy(weights[f"{index}.{name}.w"]) for name in names])
            row_scales = matrix.abs().amax(dim=1, keepdim=True) / 127 + 1e-20
            if limits_pairs:
                pair_sums = matrix[:, :-1:2] + matrix[:, 1::2]
                row_scales = row_scales.maximum(pair_sums.abs().amax(dim=1, keepdim=True) / MAX_PAIR_SUM)
            int8_matrix = _round_with_error_feedback(matrix / row_scales, moment).to(torch.int8)
            chunks = zip(names, int8_matrix.chunk(len(names)), row_scales.chunk(len(names)), strict=True)
            for name, layer_matrix, layer_scales in chunks:
                quantised[f"{index}.{name}.{matrix_key}"] = layer_matrix.contiguous().numpy()
                quantised[f"{index}.{name}.step"] = layer_scales.numpy()
    return quantised


def _compute_input_moments(model: Any, spec: EncoderSpec, blocks: Any) -> dict[torch.nn.Module, torch.Tensor]:
    """Return the sum of outer products of each layer's input tokens. For a LayerNorm, they are normalised first."""
    moments: dict[torch.nn.Module, torch.Tensor] = {}

    def accumulate_moment(layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        tokens = inputs[0].flatten(0, 1)
        if isinstance(layer, torch.nn.LayerNorm):
            tokens = torch.nn.functional.layer_norm(tokens, tokens.shape[1:], eps=layer.eps)
        moments[layer] = moments.get(layer, 0) + tokens.T @ tokens

    layers = (layer for block in blocks for layer in (block.norm1, block.attn.proj, block.norm2, block.mlp.fc2))
    hooks = [layer.register_forward_pre_hook(accumulate_moment) for layer in layers]
    pixels = np.stack([_generate_calibration_image(seed, spec.size) for seed in range(CALIBRATION_IMAGE_COUNT)])
    images = (pixels / 255 - spec.mean) / spec.std
    for batch in torch.from_numpy(images).float().permute(0, 3, 1, 2).chunk(3):
        model(batch)
    for hook in hooks:
        hook.remove()
    return moments


def _generate_calibration_image(seed: int, size: int) -> Pixels:
    """Draw overlapping discs with natural-image statistics, at a random saturation, blur, brightness and noise."""
    rng = np.random.default_rng(seed)
    image = np.full((size, size, 3), rng.uniform(0, 255), np.float32)
    saturation = rng.choice([0, 0.3, 0.6])
    disc_count = rng.choice([20, 200, 1500])
    for radius in np.sort(size / 60 / rng.uniform(0.001, 1, disc_count) ** 0.7)[::-1]:
        colour = (1 - saturation) * rng.uniform(0, 255) + saturation * rng.uniform(0, 255, 3)
        cv2.circle(image, rng.integers(0, size, 2).tolist(), int(radius), colour.tolist(), thickness=-1)
    blurred = cv2.GaussianBlur(image, (0, 0), float(rng.choice([0.4, 1, 4]))) * rng.uniform(0.4, 1.3)
    noise = rng.normal(0, rng.choice([0, 3, 10]), (size, size, 1))
    return np.asarray((blurred + noise).clip(0, 255), np.uint8)


def _round_with_error_feedback(matrix: torch.Tensor, moment: torch.Tensor) -> torch.Tensor:
    """Round `matrix` one column at a time, and adjust the later columns to compensate for each rounding error."""
    damped = moment + (DAMPING * moment.diagonal().mean() + 1e-12) * torch.eye(len(moment))
    feedback = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
    feedback = feedback / feedback.diagonal()[:, None]
    columns = matrix.T.contiguous()
    for start in range(0, len(columns), COLUMN_BLOCK_SIZE):
        end = min(start + COLUMN_BLOCK_SIZE, len(columns))
        errors = torch.zeros_like(columns[start:end])
        for index in range(start, end):
            compensated = columns[index] - feedback[start:end, index] @ errors
            columns[index] = compensated.round().clamp(-127, 127)
            errors[index - start] = compensated - columns[index]
        columns[end:] -= feedback[start:end, end:].T @ errors
    return columns.T
