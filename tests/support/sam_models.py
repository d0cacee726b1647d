"""A SAM 2 checkpoint with random weights that is small enough to run in milliseconds."""

import torch
from transformers import Sam2VideoConfig, Sam2VideoModel

WIDTH = 32


def save_tiny_sam(directory):
    """Save a checkpoint that loads as `Sam2Model` and as `Sam2VideoModel`, and return its path as a string."""
    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 4,
        "blocks_per_stage": [1, 1, 2, 1],
        "embed_dim_per_stage": [4, 8, 16, 32],
        "num_attention_heads_per_stage": [1, 1, 2, 2],
        "global_attention_blocks": [3],
        "mlp_ratio": 1.0,
    }
    config = Sam2VideoConfig(
        vision_config={
            "model_type": "sam2_vision_model",
            "backbone_config": backbone,
            "backbone_channel_list": [32, 16, 8, 4],
            "fpn_hidden_size": WIDTH,
        },
        prompt_encoder_config={"hidden_size": WIDTH},
        mask_decoder_config={"hidden_size": WIDTH, "mlp_dim": WIDTH, "num_attention_heads": 2},
        memory_attention_hidden_size=WIDTH,
        memory_attention_num_layers=1,
        memory_attention_feed_forward_hidden_size=WIDTH,
        memory_encoder_hidden_size=WIDTH,
        mask_downsampler_embed_dim=WIDTH,
        memory_fuser_embed_dim=WIDTH,
        memory_fuser_intermediate_dim=WIDTH,
        memory_fuser_num_layers=1,
        initializer_range=0.2,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        Sam2VideoModel(config).save_pretrained(directory)
    return str(directory)
