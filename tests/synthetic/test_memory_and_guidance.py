import numpy as np
import pytest
import torch

from siftlake import SiftlakeError
from siftlake.engine.devices import translate_memory_errors
from siftlake.synthetic import diffusion_model
from siftlake.synthetic.diffusion_model import DiffusionModel
from siftlake.synthetic.sampling import generate_variations
from tests.support.diffusion_models import save_stable_diffusion
from tests.synthetic.test_sampling import EMPTY_MASKS, IMAGES


@pytest.fixture(scope="module")
def sdxl_directory(tmp_path_factory):
    return save_stable_diffusion(tmp_path_factory.mktemp("sdxl"), "xl")


def generate_images(model):
    return generate_variations(model, [(1, IMAGES)], EMPTY_MASKS, "red", 0.8, 3, [5, 6, 7])


def record_batch_sizes(module):
    sizes = set()
    module.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
    return sizes


def test_batches_are_bounded_without_changing_the_images(sdxl_directory, monkeypatch):
    model = DiffusionModel(sdxl_directory, "cpu")
    encoder_sizes, decoder_sizes = record_batch_sizes(model.vae.encoder), record_batch_sizes(model.vae.decoder)
    expected = generate_images(model)
    assert encoder_sizes == decoder_sizes == {1}
    monkeypatch.setattr(diffusion_model, "MAX_LATENT_POSITIONS", 2 * 8 * 8)
    unet_sizes = record_batch_sizes(model.unet)
    np.testing.assert_allclose(generate_images(model), expected, atol=0.1)
    assert unet_sizes == {1, 2}


@pytest.mark.parametrize("force_zeros", [True, False])
def test_sdxl_guidance_matches_the_diffusers_pipeline(sdxl_directory, force_zeros):
    model = DiffusionModel(sdxl_directory, "cpu")
    pipeline = model._pipeline
    pipeline.register_to_config(force_zeros_for_empty_prompt=force_zeros)
    pipeline.scheduler = model.create_scheduler("DPMSolverMultistepScheduler")
    noise = torch.randn(4, 8, 8, generator=torch.Generator().manual_seed(5))[None]
    source_latents = model.encode(torch.from_numpy(IMAGES[:1]).permute(0, 3, 1, 2) / 127.5 - 1)
    latents = model.noise_scheduler.add_noise(source_latents, noise, torch.tensor(799))
    expected = pipeline("red", timesteps=[799, 435, 154], latents=latents, guidance_scale=5, output_type="np").images
    np.testing.assert_allclose(generate_images(model)[:1], 255 * expected, atol=0.1)


def test_half_precision_checkpoint_samples_with_a_half_precision_unet(sdxl_directory, tmp_path):
    DiffusionModel(sdxl_directory, "cpu")._pipeline.to(torch.bfloat16).save_pretrained(tmp_path)
    model = DiffusionModel(str(tmp_path), "cpu")
    expected = generate_images(model)
    torch.nn.Module.to(model.unet, torch.bfloat16)
    assert np.abs(generate_images(model) - expected).mean() < 5


def test_memory_error_has_the_outermost_advice():
    with (
        pytest.raises(SiftlakeError, match=r"^The device ran out of memory\. Pass a smaller --model\.$"),
        translate_memory_errors("Pass a smaller --model."),
        translate_memory_errors(),
    ):
        torch.empty(2**60, dtype=torch.uint8)
