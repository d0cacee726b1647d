"""Real diffusers pipelines, tiny and with random weights."""

import diffusers
import tokenizers
import torch
import transformers

BLOCK_CONFIG = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}


def save_pixel_model(directory):
    torch.manual_seed(0)
    block_types = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(sample_size=16, **block_types, **BLOCK_CONFIG)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(directory)
    return str(directory)


def save_stable_diffusion(directory, variant):
    """`variant` is 1, 2 (which predicts velocity), inpainting or xl."""
    torch.manual_seed(0)
    xl_config = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 32,
    }
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        in_channels=9 if variant == "inpainting" else 4,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        cross_attention_dim=16 if variant == "xl" else 8,
        attention_head_dim=2,
        **BLOCK_CONFIG | (xl_config if variant == "xl" else {}),
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, **BLOCK_CONFIG
    )
    word_tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "red": 1, "blue": 2}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer, pad_token="?", model_max_length=6)
    text_config = transformers.CLIPTextConfig(
        vocab_size=3, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=1, projection_dim=8,
        bos_token_id=0, eos_token_id=0, pad_token_id=0,
    )  # fmt: skip
    scheduler = diffusers.PNDMScheduler(
        steps_offset=1, skip_prk_steps=True, prediction_type="v_prediction" if variant == 2 else "epsilon"
    )
    components = {
        "vae": vae,
        "unet": unet,
        "scheduler": scheduler,
        "tokenizer": tokenizer,
        "text_encoder": transformers.CLIPTextModel(text_config),
    }
    if variant == "xl":
        second_encoder = {
            "tokenizer_2": tokenizer,
            "text_encoder_2": transformers.CLIPTextModelWithProjection(text_config),
        }
        pipeline = diffusers.StableDiffusionXLPipeline(**components, **second_encoder)
    else:
        pipeline_class = (
            diffusers.StableDiffusionInpaintPipeline if variant == "inpainting" else diffusers.StableDiffusionPipeline
        )
        pipeline = pipeline_class(
            **components, safety_checker=None, feature_extractor=None, requires_safety_checker=False
        )
    pipeline.save_pretrained(directory)
    return str(directory)
