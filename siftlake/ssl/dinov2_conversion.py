"""Converting transformers' DINOv2 into timm's ViT, for which there are faster inference engines."""

from typing import Any

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn

MIN_EQUIVALENT_COSINE = 0.99999


@torch.no_grad()
def convert_dinov2(model: Any, pixels: Tensor, expected_features: Tensor) -> nn.Module | None:
    """Return `model` as a timm ViT for inputs of the size of `pixels`, or None if it is not a plain DINOv2.

    The result must reproduce `expected_features`, the class tokens that `model` computes for `pixels`.
    """
    config, size = model.config, pixels.shape[-1]
    if config.model_type != "dinov2" or config.use_swiglu_ffn or not config.qkv_bias or size % config.patch_size:
        return None
    vit: Any = VisionTransformer(
        img_size=size,
        patch_size=config.patch_size,
        num_classes=0,
        embed_dim=config.hidden_size,
        depth=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        mlp_ratio=config.mlp_ratio,
        init_values=1.0,
        weight_init="skip",
    ).eval()
    embeddings = model.embeddings
    vit.cls_token.copy_(embeddings.cls_token)
    vit.pos_embed.copy_(embeddings.interpolate_pos_encoding(vit.pos_embed, size, size))
    vit.patch_embed.proj.load_state_dict(embeddings.patch_embeddings.projection.state_dict())
    vit.norm.load_state_dict(model.layernorm.state_dict())
    for block, layer in zip(vit.blocks, model.encoder.layer, strict=True):
        # The parameters' names differ between releases of transformers, but their order does not.
        source = list(layer.parameters())
        qkv = torch.cat(source[2:8:2]), torch.cat(source[3:8:2])
        for target, value in zip(block.parameters(), [*source[:2], *qkv, *source[8:]], strict=True):
            target.copy_(value)
    return vit if torch.cosine_similarity(vit(pixels), expected_features).min() >= MIN_EQUIVALENT_COSINE else None
