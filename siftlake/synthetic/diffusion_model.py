"""One interface to a diffusers model: a pixel-space DDPM, or a Stable Diffusion with a UNet."""

from typing import Any

import torch
from torch import Tensor

from siftlake.engine.devices import get_fast_half_dtypes
from siftlake.errors import SiftlakeError, get_first_line

GUIDANCE_SCALE = 5.0
MAX_LATENT_POSITIONS = 16 * 64 * 64  # in one batch of the UNet: 16 images of 512 px for Stable Diffusion


class DiffusionModel:
    """Images are (n, 3, side, side) tensors in [-1, 1].

    A pixel-space model has no VAE: its latents are its images, and it ignores prompts.
    """

    def __init__(self, name: str, device: str) -> None:
        pipeline = _load_pipeline(name).to(device)
        self.device = device
        self._pipeline = pipeline
        self._prompt_cache: dict[tuple[str | None, int], list[Tensor]] = {}
        self.unet = pipeline.unet.requires_grad_(False).to(memory_format=torch.channels_last)
        self.vae = getattr(pipeline, "vae", None)
        if self.vae:
            self.vae.enable_slicing()  # one image at a time: at 512 px, each needs 0.75 GiB of activations
        self._scheduler_config = pipeline.scheduler.config
        self.noise_scheduler = self.create_scheduler("DDPMScheduler")
        self.vae_stride: int = pipeline.vae_scale_factor if self.vae else 1
        self.native_size = self.vae_stride * int(torch.tensor(self.unet.config.sample_size).min())
        self.size_multiple = self.vae_stride * 2 ** (len(self.unet.config.block_out_channels) - 1)

    def create_scheduler(self, class_name: str) -> Any:
        """Return a diffusers scheduler of class `class_name`, with this model's noise schedule."""
        import diffusers

        return getattr(diffusers, class_name).from_config(self._scheduler_config, use_karras_sigmas=False)

    def convert_to_half_precision(self) -> None:
        """Cast the UNet to 16 bits if the device is faster that way. It cannot be fine-tuned afterwards."""
        if dtypes := get_fast_half_dtypes(self.device):
            torch.nn.Module.to(self.unet, dtypes[0])

    def get_max_batch_size(self, side: int) -> int:
        """Return how many images of `side` pixels the UNet takes at once, which bounds its activations."""
        return max(1, MAX_LATENT_POSITIONS // (side // self.vae_stride) ** 2)

    def get_start_timestep(self, strength: float) -> int:
        """Return the timestep that lies the fraction `strength` of the way to pure noise."""
        return max(1, round(strength * (len(self.noise_scheduler.alphas_cumprod) - 1)))

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        return self.vae.encode(images).latent_dist.mode() * self.vae.config.scaling_factor if self.vae else images

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        return self.vae.decode(latents / self.vae.config.scaling_factor).sample if self.vae else latents

    def build_inpainting_input(self, images: Tensor, latents: Tensor, preserve_masks: Tensor) -> Tensor:
        """Return the `inpainting_input` of `predict`, for (n, 1, side, side) `preserve_masks` of 0 and 1.

        Channel 0 is 1 where the latents are regenerated. For an inpainting UNet, the masked images' latents follow.
        """
        regenerate_masks = 1 - torch.nn.functional.adaptive_max_pool2d(preserve_masks, latents.shape[2:])
        if self.unet.config.in_channels > latents.shape[1]:
            return torch.cat([regenerate_masks, self.encode(images * preserve_masks)], dim=1)
        return regenerate_masks

    def predict(
        self, noisy_latents: Tensor, timesteps: Tensor, prompt: str, inpainting_input: Tensor, *, guided: bool
    ) -> Tensor:
        """Return the predicted noise or velocity, with classifier-free guidance if `guided`."""
        inputs = noisy_latents
        if self.unet.config.in_channels > inputs.shape[1]:
            inputs = torch.cat([inputs, inpainting_input], dim=1)
        inputs = inputs.to(self.unet.dtype).contiguous(memory_format=torch.channels_last)
        if not self.vae:
            return self.unet(inputs, timesteps).sample.float()  # type: ignore[no-any-return]

        def predict_with_prompt(text: str | None) -> Tensor:
            image_side = inputs.shape[-1] * self.vae_stride
            conditioning = self._build_conditioning(text, len(inputs), image_side)
            return self.unet(inputs, timesteps, **conditioning).sample.float()  # type: ignore[no-any-return]

        if guided:
            return torch.lerp(predict_with_prompt(None), predict_with_prompt(prompt), GUIDANCE_SCALE)
        return predict_with_prompt(prompt)

    @torch.no_grad()
    def _build_conditioning(self, prompt: str | None, batch_size: int, side: int) -> dict[str, Any]:
        """Return the UNet's keyword arguments for `prompt`, or the unconditional ones for None.

        SDXL also takes a pooled embedding and the image size.
        """
        if (prompt, side) not in self._prompt_cache:
            outputs = self._pipeline.encode_prompt(
                prompt or "", device=self.device, num_images_per_prompt=1, do_classifier_free_guidance=False
            )
            tensors = [tensor for tensor in outputs if tensor is not None]
            if prompt is None and self._pipeline.config.get("force_zeros_for_empty_prompt"):
                tensors = [torch.zeros_like(tensor) for tensor in tensors]  # SDXL was trained with these
            if len(tensors) > 1:
                tensors.append(torch.tensor([[side, side, 0, 0, side, side]], device=self.device))
            self._prompt_cache[prompt, side] = tensors
        token_embeddings, *sdxl_tensors = (
            tensor.repeat_interleave(batch_size, 0) for tensor in self._prompt_cache[prompt, side]
        )
        token_embeddings = token_embeddings.to(self.unet.dtype)  # the UNet casts the others after embedding the size
        sdxl_conditioning = dict(zip(("text_embeds", "time_ids"), sdxl_tensors, strict=False))
        return {"encoder_hidden_states": token_embeddings, "added_cond_kwargs": sdxl_conditioning or None}


def _load_pipeline(name: str) -> Any:
    import diffusers
    import transformers

    for library in (diffusers, transformers):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    try:
        pipeline_class: Any = diffusers.DiffusionPipeline
        pipeline = pipeline_class.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
        unet_class = diffusers.UNet2DConditionModel if hasattr(pipeline, "vae") else diffusers.UNet2DModel
        if not isinstance(getattr(pipeline, "unet", None), unet_class):
            raise ValueError(f"{type(pipeline).__name__} is not supported")
    except Exception as error:  # the hub client, the file readers and diffusers each have their own exception types
        cause = get_first_line(error).partition(". ")[0]
        raise SiftlakeError(
            f"Could not load the diffusion model {name!r}: {cause}. --model takes the hub name or directory of a "
            "DDPM, or of a Stable Diffusion 1, 2 or XL, with safetensors weights."
        ) from error
    return pipeline
