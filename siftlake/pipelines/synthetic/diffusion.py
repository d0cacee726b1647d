"""The diffusion model of a `fill` run: loading it, fine-tuning it, and regenerating images of any size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from siftlake.arrays import Mask, Pixels, get_evenly_spaced_indices
from siftlake.commands.models import FillOptions
from siftlake.engine.devices import DeviceConfig, use_seed
from siftlake.engine.trainable_module import Schedule
from siftlake.engine.trainer import fit_module
from siftlake.errors import SiftlakeError
from siftlake.media.image import decode_image
from siftlake.pipelines.datasets.image_loading import create_unreadable_error, decode_samples
from siftlake.pipelines.synthetic.plan import GenerationPlan
from siftlake.synthetic.diffusion_model import DiffusionModel
from siftlake.synthetic.fine_tuning import (
    FULL_LEARNING_RATE,
    LORA_LEARNING_RATE,
    DiffusionFineTuningModule,
    add_lora_adapter,
)
from siftlake.synthetic.postprocessing import resize_square, resize_square_mask, restore_detail
from siftlake.synthetic.sampling import generate_variations

PIXEL_MODEL_STEPS = 8  # at a strength of 1
LATENT_MODEL_STEPS = 15
FINE_TUNING_BATCH_SIZE = 8
MAX_FINE_TUNING_IMAGES = 2000
FULL_FINE_TUNING_EPOCHS = 20
LORA_STEPS = 200


@dataclass
class Diffuser:
    """Loads the model on first use, so that a method without diffusion needs none."""

    options: FillOptions  # with `device` resolved
    model_name: str
    skipped: dict[str, str]  # receives each unreadable image, with its error message

    @cached_property
    def model(self) -> DiffusionModel:
        self.options.progress("Loading the diffusion model", 0, 0)
        return DiffusionModel(self.model_name, self.options.device)

    @cached_property
    def side(self) -> int:
        """The side of the generated images: the nearest size to the requested one that the model accepts."""
        requested_side = self.options.size or self.model.native_size
        return int(max(1, round(requested_side / self.model.size_multiple)) * self.model.size_multiple)

    def get_step_count(self, strength: float) -> int:
        default_count = LATENT_MODEL_STEPS if self.model.vae else math.ceil(PIXEL_MODEL_STEPS * strength)
        return self.options.steps or default_count

    def regenerate_images(
        self,
        plan: GenerationPlan,
        label: str,
        source_sets: Sequence[Sequence[Pixels]],
        preserve_masks: Sequence[Mask],
        seeds: Sequence[int],
    ) -> list[Pixels]:
        """Return a variation of the first image of each of `source_sets`, of that image's size.

        If the plan's method blends, each set has a second image. The pixels in `preserve_masks` stay as they are.
        """
        method = plan.method
        self.model.convert_to_half_precision()
        if method.adapts:
            self.model.unet.set_adapter(_get_adapter_name(plan, label))
        weighted_sources = [
            (weight, np.stack([resize_square(image, self.side) for image in images]))
            for weight, images in zip((1 - method.blend, method.blend), zip(*source_sets, strict=True), strict=False)
        ]
        square_masks = np.stack([resize_square_mask(mask, self.side) for mask in preserve_masks])
        prompt, step_count = self._format_prompt(label), self.get_step_count(method.strength)
        outputs = generate_variations(
            self.model, weighted_sources, square_masks, prompt, method.strength, step_count, seeds
        )
        return list(map(restore_detail, (images[0] for images in source_sets), outputs, preserve_masks))

    def fine_tune(self, plan: GenerationPlan, checkpoint_directory: Path, seconds: float) -> None:
        """Train an adapter per class for the `lora` method, or all of a pixel-space model for restyling."""
        if not (plan.method.adapts or plan.method.restyles):
            return
        model, seed = self.model, self.options.seed
        batch_size = min(FINE_TUNING_BATCH_SIZE, model.get_max_batch_size(self.side))
        if plan.method.adapts:
            for number, label in enumerate(plan.deficits):
                with use_seed(seed):
                    add_lora_adapter(model, _get_adapter_name(plan, label))
                samples = plan.sources.samples[plan.rows_by_class[label]]
                epochs = LORA_STEPS / max(1, len(samples) // batch_size)
                schedule = Schedule(epochs, batch_size, seconds / len(plan.deficits), seed)
                self._fit_model(plan, samples, label, schedule, checkpoint_directory / f"{number}.pt")
        elif not model.vae:
            model.unet.requires_grad_(True)
            schedule = Schedule(FULL_FINE_TUNING_EPOCHS, batch_size, seconds, seed)
            self._fit_model(plan, plan.real_samples, "", schedule, checkpoint_directory / "whole.pt")

    def _fit_model(
        self, plan: GenerationPlan, samples: pl.DataFrame, label: str, schedule: Schedule, checkpoint_path: Path
    ) -> None:
        def decode_square(data: bytes) -> Pixels:
            return resize_square(decode_image(data, min_shorter_side=self.side).rgb, self.side)

        samples = samples[get_evenly_spaced_indices(len(samples), MAX_FINE_TUNING_IMAGES)]
        images = [image for _, image in decode_samples(samples, decode_square, self.skipped)]
        if not images:
            raise create_unreadable_error("No training image could be read", self.skipped)
        learning_rate = LORA_LEARNING_RATE if plan.method.adapts else FULL_LEARNING_RATE
        module = DiffusionFineTuningModule(
            self.model, np.stack(images), self._format_prompt(label), plan.method.strength, learning_rate
        )
        step = f"Fine-tuning the diffusion model on {label or 'the training images'}"
        devices = DeviceConfig(self.options.device)
        if failure := fit_module(module, schedule, devices, checkpoint_path, step, self.options.progress).failure:
            raise SiftlakeError(f"The diffusion model could not be fine-tuned: {failure}. Try another --model.")

    def _format_prompt(self, label: str) -> str:
        return self.options.prompt.replace("{label}", label.replace("_", " "))


def _get_adapter_name(plan: GenerationPlan, label: str) -> str:
    return f"class{list(plan.deficits).index(label)}"
