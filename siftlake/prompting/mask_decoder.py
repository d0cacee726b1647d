"""SAM 2's prompt encoder and mask decoder, for feature maps of any size and with all four masks of each prompt.

transformers' own forward pass takes only the feature maps of a square input of the checkpoint's size, and returns
either the single mask or the three alternatives.
"""

from typing import Any

import torch
from torch import Tensor

# SAM 2's point labels. A prompt ends with one padding point.
PADDING, NEGATIVE, POSITIVE, BOX_START, BOX_END = -1, 0, 1, 2, 3


def decode_masks(
    model: Any, feature_maps: list[Tensor], points: Tensor, labels: Tensor, mask_logits: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the mask logits (prompts, 4, rows, columns) and their predicted IoUs (prompts, 4).

    `feature_maps` are one image's (1, channels, rows, columns) maps at strides 4, 8 and 16. `points` is (prompts, n, 2)
    in fractions of the input's size, `labels` is (prompts, n), and `mask_logits` is (prompts, 1, rows, columns).
    """
    encoder, decoder = model.prompt_encoder, model.mask_decoder
    fine_map, medium_map, embedding = feature_maps
    rows, columns = embedding.shape[-2:]
    dense = encoder.no_mask_embed.weight[..., None, None] if mask_logits is None else encoder.mask_embed(mask_logits)
    embedding = embedding + model.no_memory_embedding.view(1, -1, 1, 1) + dense
    output_tokens = torch.cat([decoder.obj_score_token.weight, decoder.iou_token.weight, decoder.mask_tokens.weight])
    tokens = torch.cat([output_tokens.expand(len(points), -1, -1), _embed_points(encoder, points, labels)], dim=1)
    tokens, image_tokens = decoder.transformer(
        point_embeddings=tokens[:, None],
        image_embeddings=embedding.expand(len(points), -1, -1, -1),
        image_positional_embeddings=_embed_grid(model, rows, columns),
        attention_similarity=None,
    )
    upscaled = decoder.upscale_conv1(image_tokens.view(len(points), rows, columns, -1).permute(0, 3, 1, 2))
    upscaled = decoder.activation(decoder.upscale_layer_norm(upscaled + medium_map))
    upscaled = decoder.activation(decoder.upscale_conv2(upscaled) + fine_map)
    kernels = [mlp(tokens[:, 0, 2 + index]) for index, mlp in enumerate(decoder.output_hypernetworks_mlps)]
    logits = torch.einsum("pmc,pchw->pmhw", torch.stack(kernels, dim=1), upscaled)
    return logits, decoder.iou_prediction_head(tokens[:, 0, 1])


def _embed_points(encoder: Any, points: Tensor, labels: Tensor) -> Tensor:
    embedded = encoder.shared_embedding(points) + encoder.point_embed(labels.clamp(min=0))
    return torch.where(labels[..., None] == PADDING, encoder.not_a_point_embed.weight, embedded)


def _embed_grid(model: Any, rows: int, columns: int) -> Tensor:
    """Return the (1, channels, `rows`, `columns`) positional embedding of the centres of a feature map's cells."""
    xs, ys = ((torch.arange(count, device=model.device) + 0.5) / count for count in (columns, rows))
    centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1)
    embedding: Tensor = model.shared_image_embedding(centres).permute(2, 0, 1)[None]
    return embedding
