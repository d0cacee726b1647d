"""Fine-tuning of a diffusion model, either in full or through a LoRA adapter."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from siftlake.arrays import Ints, Pixels
from siftlake.engine.trainable_module import TrainableModule, TrainingState, ValidationResult, convert_to_float_images
from siftlake.synthetic.diffusion_model import DiffusionModel

FULL_LEARNING_RATE = 4e-5
LORA_LEARNING_RATE = 1e-3
LORA_RANK = 4
ATTENTION_LAYERS = ["to_q", "to_k", "to_v", "to_out.0"]


def add_lora_adapter(model: DiffusionModel, adapter_name: str) -> None:
    """Add an adapter to the UNet, and activate it.

    A pixel-space model has so few attention layers that its convolutions are adapted too.
    """
    from diffusers.loaders.peft import PeftAdapterMixin
    from peft import LoraConfig

    if not isinstance(model.unet, PeftAdapterMixin):
        model.unet.__class__ = type("Adaptable", (type(model.unet), PeftAdapterMixin), {})
    layers = ATTENTION_LAYERS if model.vae else [*ATTENTION_LAYERS, "conv1", "conv2"]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # peft warns about existing adapters
        model.unet.add_adapter(LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=layers), adapter_name)


class DiffusionFineTuningModule(TrainableModule):
    """Trains the UNet parameters that require a gradient on (n, side, side, 3) `images`. Checkpoints hold only those.

    It trains on the noise levels up to `strength`, since sampling visits no others.
    """

    def __init__(
        self, model: DiffusionModel, images: Pixels, prompt: str, strength: float, learning_rate: float
    ) -> None:
        super().__init__()
        self.model = model
        self.images = images
        self.prompt = prompt
        self.learning_rate = learning_rate
        self.row_count = len(images)
        self.max_timestep = model.get_start_timestep(strength)
        # This attribute's name is the key prefix in checkpoints.
        self.tuned = nn.ParameterList(parameter for parameter in model.unet.parameters() if parameter.requires_grad)

    def get_learning_rates(self) -> list[tuple[nn.Parameter, float]]:
        return [(parameter, self.learning_rate) for parameter in self.tuned]

    def load_batch(self, indices: Ints, rng: np.random.Generator) -> tuple[Any, ...]:
        timesteps = rng.integers(self.max_timestep + 1, size=len(indices))
        return torch.from_numpy(self.images[indices]), torch.from_numpy(timesteps)

    def forward(self, batch: list[Any], schedule_fraction: Tensor) -> Tensor:
        pixels, timesteps = batch
        images = 2 * convert_to_float_images(pixels) - 1
        scheduler = self.model.noise_scheduler
        with torch.autocast(images.device.type, enabled=False):
            latents = self.model.encode(images)
            noise = torch.randn_like(latents)
            inpainting_input = self.model.build_inpainting_input(images, latents, torch.zeros_like(images[:, :1]))
        noisy_latents = scheduler.add_noise(latents, noise, timesteps)
        prediction = self.model.predict(noisy_latents, timesteps, self.prompt, inpainting_input, guided=False)
        predicts_velocity = scheduler.config.prediction_type == "v_prediction"
        target = scheduler.get_velocity(latents, noise, timesteps) if predicts_velocity else noise
        return nn.functional.mse_loss(prediction, target)

    def run_validation(self, state: TrainingState, mean_loss: float) -> ValidationResult:
        return ValidationResult({})
