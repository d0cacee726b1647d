import numpy as np
import pytest
import torch

from siftlake.engine.devices import DeviceConfig
from siftlake.engine.trainable_module import Schedule
from siftlake.engine.trainer import fit_module
from siftlake.synthetic.diffusion_model import DiffusionModel
from siftlake.synthetic.fine_tuning import DiffusionFineTuningModule, add_lora_adapter
from siftlake.synthetic.postprocessing import resize_square
from siftlake.synthetic.sampling import generate_variations
from tests.support.basics import create_image
from tests.support.diffusion_models import save_pixel_model, save_stable_diffusion

IMAGES = np.stack([resize_square(np.asarray(create_image(seed)), 16) for seed in range(3)])
EMPTY_MASKS = np.zeros((3, 16, 16), bool)


def count_parameters(module):
    return sum(map(torch.numel, module.parameters()))


@pytest.mark.parametrize("variant", ["pixels", 1, 2, "inpainting", "xl"])
def test_each_model_variant_samples_by_seed_and_trains_a_lora(variant, tmp_path):
    model_path = save_pixel_model(tmp_path) if variant == "pixels" else save_stable_diffusion(tmp_path, variant)
    model = DiffusionModel(model_path, "cpu")

    def generate_images(prompt="red", seeds=(0, 1, 2)):
        count = len(seeds)
        return generate_variations(model, [(1, IMAGES[:count])], EMPTY_MASKS[:count], prompt, 0.3, 2, seeds)

    baseline = generate_images()
    assert (model.native_size, baseline.shape) == (16, IMAGES.shape)
    assert np.abs(generate_images(seeds=[0]) - baseline[:1]).max() < 0.1
    assert np.abs(generate_images(seeds=[7]) - baseline[:1]).max() > 0.1
    assert (np.abs(generate_images("blue") - baseline).max() > 0) == (variant != "pixels")

    add_lora_adapter(model, "adapter")
    module = DiffusionFineTuningModule(model, IMAGES, "red", 0.3, 0.1)
    assert 0 < count_parameters(module) < count_parameters(model.unet) / 2
    assert not fit_module(module, Schedule(2, 3), DeviceConfig(), tmp_path / "lora.pt", "").failure
    model.convert_to_half_precision()
    assert np.abs(generate_images() - baseline).max() > 1


def test_sampling_matches_the_diffusers_pipeline(tmp_path):
    model = DiffusionModel(save_stable_diffusion(tmp_path, 2), "cpu")
    pipeline = model._pipeline
    pipeline.scheduler = model.create_scheduler("DPMSolverMultistepScheduler")
    noise = torch.randn(4, 8, 8, generator=torch.Generator().manual_seed(5))[None]
    source_latents = model.encode(torch.from_numpy(IMAGES[:1]).permute(0, 3, 1, 2) / 127.5 - 1)
    latents = model.noise_scheduler.add_noise(source_latents, noise, torch.tensor(799))
    expected = pipeline("red", timesteps=[799, 435, 154], latents=latents, guidance_scale=5, output_type="np").images
    actual = generate_variations(model, [(1, IMAGES[:1])], EMPTY_MASKS[:1], "red", 0.8, 3, [5])
    assert actual == pytest.approx(255 * expected, abs=0.1)
