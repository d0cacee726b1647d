"""The sampling loop of every generation method: add noise to source images, then denoise them."""

from collections.abc import Sequence

import numpy as np
import torch

from siftlake.arrays import Floats, Mask, Pixels
from siftlake.engine.trainable_module import convert_to_float_images
from siftlake.synthetic.diffusion_model import DiffusionModel


def generate_variations(
    model: DiffusionModel,
    weighted_sources: Sequence[tuple[float, Pixels]],
    preserve_masks: Mask,
    prompt: str,
    strength: float,
    steps: int,
    seeds: Sequence[int],
) -> Floats:
    """Return (n, side, side, 3) generated images with values from 0 to 255.

    Sampling starts from the weighted sum of the latents of `weighted_sources`, which are pairs of a weight and
    (n, side, side, 3) images. It does not change the pixels in the (n, side, side) `preserve_masks`. An image's noise
    depends only on its entry in `seeds`, not on the rest of the batch.
    """
    batch_size = model.get_max_batch_size(preserve_masks.shape[1])
    outputs = []
    for start in range(0, len(seeds), batch_size):
        rows = slice(start, start + batch_size)
        sources = [(weight, pixels[rows]) for weight, pixels in weighted_sources]
        outputs.append(_generate_batch(model, sources, preserve_masks[rows], prompt, strength, steps, seeds[rows]))
    return np.concatenate(outputs)


@torch.no_grad()
def _generate_batch(
    model: DiffusionModel,
    weighted_sources: Sequence[tuple[float, Pixels]],
    preserve_masks: Mask,
    prompt: str,
    strength: float,
    steps: int,
    seeds: Sequence[int],
) -> Floats:
    weights = [weight for weight, _ in weighted_sources]
    sources = [
        2 * convert_to_float_images(torch.from_numpy(pixels).to(model.device)) - 1 for _, pixels in weighted_sources
    ]
    weighted_latents = [weight * model.encode(images) for weight, images in zip(weights, sources, strict=True)]
    source_latents = torch.stack(weighted_latents).sum(dim=0)
    masks = torch.from_numpy(preserve_masks).to(source_latents)[:, None]
    inpainting_input = model.build_inpainting_input(sources[0], source_latents, masks)
    regenerate_masks = inpainting_input[:, :1]
    noise = torch.stack(
        [torch.randn(source_latents.shape[1:], generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    ).to(source_latents)

    solver = model.create_scheduler("DPMSolverMultistepScheduler")
    step_fractions = np.linspace(0, 1, steps + 1)[1:] ** 1.5
    timesteps = np.unique((model.get_start_timestep(strength) * step_fractions).round().astype(int))
    solver.set_timesteps(timesteps=timesteps[::-1].tolist(), device=model.device)
    latents = model.noise_scheduler.add_noise(source_latents, noise, solver.timesteps[0])
    for timestep in solver.timesteps:
        noisy_sources = model.noise_scheduler.add_noise(source_latents, noise, timestep)
        latents = torch.lerp(noisy_sources, latents, regenerate_masks)
        prediction = model.predict(latents, timestep.expand(len(seeds)), prompt, inpainting_input, guided=True)
        latents = solver.step(prediction, timestep, latents).prev_sample
    generated = model.decode(torch.lerp(source_latents, latents, regenerate_masks))
    return np.asarray(((generated.clamp(-1, 1) + 1) * 127.5).permute(0, 2, 3, 1).cpu().numpy())
