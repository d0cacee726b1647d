"""The segmenter computes what transformers' SAM 2 computes, and reports a checkpoint that it cannot use."""

import json

import numpy as np
import pytest
import torch

from siftlake.prompting.schema import Click, ImageEncoding, Prompt
from siftlake.prompting.segmenter import PIXEL_MEAN, PIXEL_STD, CheckpointError, Segmenter


@pytest.fixture(scope="module")
def segmenter(tiny_sam):
    return Segmenter(tiny_sam)


@torch.no_grad()
def test_the_compiled_encoder_matches_transformers_where_windows_need_padding(segmenter):
    pixels = np.random.default_rng(0).integers(0, 256, (96, 288, 3), np.uint8)
    model = segmenter.model
    normalised = torch.from_numpy((pixels - PIXEL_MEAN) / PIXEL_STD).permute(2, 0, 1)[None]
    fine_map, medium_map, embedding = model.vision_encoder(normalised).fpn_hidden_states
    expected_maps = model.mask_decoder.conv_s0(fine_map), model.mask_decoder.conv_s1(medium_map), embedding
    for actual, expected in zip(segmenter.encode_pixels(pixels, (288, 96)), expected_maps, strict=True):
        assert (actual - expected).norm() < 0.002 * expected.norm()


@torch.no_grad()
def test_clicks_in_a_crop_decode_as_in_transformers(segmenter):
    rng, model = np.random.default_rng(0), segmenter.model
    shapes = (256, 256, 4), (128, 128, 8), (64, 64, 32)
    maps = [rng.standard_normal(shape, np.float32) for shape in shapes]
    previous_logits = rng.standard_normal((256, 256), np.float32)
    encoding = ImageEncoding((100, 200, 612, 712), (2000, 2000), maps)
    prompt = Prompt((Click(150, 300), Click(400, 260, False)), previous_logits=previous_logits)
    _, *alternatives = segmenter.decode(encoding, [prompt])[0]

    embeddings = [torch.from_numpy(level).permute(2, 0, 1)[None] for level in maps]
    embeddings[-1] = embeddings[-1] + model.no_memory_embedding.view(1, -1, 1, 1)
    expected = model(
        image_embeddings=embeddings,
        input_points=torch.tensor([[[[99.5, 199.5], [599.5, 119.5]]]]),
        input_labels=torch.tensor([[[1, 0]]]),
        input_masks=torch.from_numpy(previous_logits)[None, None],
    )
    expected_logits = expected.pred_masks[0, 0, expected.iou_scores.flatten().argsort(descending=True)]
    np.testing.assert_allclose([mask.logits for mask in alternatives], expected_logits, atol=1e-3)


def test_a_missing_or_foreign_checkpoint_is_reported(tmp_path):
    with pytest.raises(CheckpointError, match="Could not load the SAM 2 checkpoint"):
        Segmenter(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit"}))
    with pytest.raises(CheckpointError, match="its model type is 'vit'"):
        Segmenter(str(tmp_path))
