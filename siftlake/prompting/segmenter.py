"""A loaded SAM 2 checkpoint: it encodes an image once, and then decodes any number of prompts into masks."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import batched, groupby
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from siftlake import defaults
from siftlake.arrays import Floats, Pixels
from siftlake.engine.devices import enter_inference_mode
from siftlake.errors import SiftlakeError, get_first_line
from siftlake.parallel import get_core_count
from siftlake.prompting.mask_decoder import BOX_END, BOX_START, NEGATIVE, PADDING, POSITIVE, decode_masks
from siftlake.prompting.regions import INPUT_SIZES, choose_input_size
from siftlake.prompting.schema import Candidate, ImageEncoding, Prompt, Region, Size
from siftlake.ssl.timm_models import hash_weights
from siftlake.ssl.transformers_models import load_pretrained

PIXEL_MEAN = np.array([123.675, 116.28, 103.53], np.float32)
PIXEL_STD = np.array([58.395, 57.12, 57.375], np.float32)
PROMPT_BATCH_SIZES = {"cpu": 4, "cuda": 32}


class CheckpointError(SiftlakeError):
    """A SAM 2 checkpoint cannot be downloaded or read."""


def load_sam_model(name: str) -> Any:
    """Return transformers' Sam2Model with the weights of `name`, a hub name or a directory."""
    try:
        model_type = load_pretrained("AutoConfig", name).model_type
        if model_type not in ("sam2", "sam2_video"):
            raise ValueError(f"its model type is {model_type!r}")
        model, loading_info = load_pretrained("Sam2Model", name, dtype=torch.float32, output_loading_info=True)
        if loading_info["missing_keys"]:
            raise ValueError(f"it lacks the weights {min(loading_info['missing_keys'])!r}")
    except Exception as error:  # the hub client, the file readers and transformers raise different exception types
        raise CheckpointError(
            f"Could not load the SAM 2 checkpoint {name!r}: {get_first_line(error).partition('. ')[0]}. "
            "Pass --checkpoint with a SAM 2 model's name or local directory."
        ) from error
    return model.eval()


class Segmenter:
    """Its methods may be called from several threads. `device` is "cpu" or "cuda"."""

    def __init__(self, name: str = defaults.SAM_CHECKPOINT, device: str = "cpu") -> None:
        model = load_sam_model(name)
        self.key = hash_weights(model)[:16]
        self.device = device
        self.model = model.to(device)
        self._get_compiled_encoder = lru_cache(len(INPUT_SIZES))(partial(_compile_encoder, model))

    def encode(self, pixels: Pixels, region: Region | None = None) -> ImageEncoding:
        """Encode `region` of the (height, width, 3) RGB `pixels`; by default the whole image."""
        image_size = pixels.shape[1], len(pixels)
        x1, y1, x2, y2 = region = region or (0, 0, *image_size)
        maps = self.encode_pixels(pixels[y1:y2, x1:x2], choose_input_size((x2 - x1, y2 - y1)))
        return ImageEncoding(region, image_size, [level[0].permute(1, 2, 0).cpu().numpy() for level in maps])

    def encode_pixels(self, pixels: Pixels, input_size: Size) -> list[Tensor]:
        """Return the three (1, channels, rows, columns) feature maps of `pixels` at `input_size`, a multiple of 32."""
        is_reduced = pixels.shape[1] >= input_size[0] and len(pixels) >= input_size[1]
        resized = cv2.resize(pixels, input_size, interpolation=cv2.INTER_AREA if is_reduced else cv2.INTER_LINEAR)
        normalised = (resized[None] - PIXEL_MEAN) / PIXEL_STD
        if self.device == "cpu":
            levels = self._get_compiled_encoder(input_size).create_infer_request().infer([normalised]).to_tuple()
            return [torch.from_numpy(level).permute(0, 3, 1, 2) for level in levels]
        with enter_inference_mode(self.model):
            pixel_values = self._to_tensor(normalised).permute(0, 3, 1, 2)
            fine_map, medium_map, embedding = self.model.vision_encoder(pixel_values).fpn_hidden_states
            decoder = self.model.mask_decoder
            return [decoder.conv_s0(fine_map).float(), decoder.conv_s1(medium_map).float(), embedding.float()]

    def decode(self, encoding: ImageEncoding, prompts: Sequence[Prompt]) -> list[list[Candidate]]:
        """Return the four candidates of each of `prompts`, with the one that SAM 2 prefers first."""
        maps = [self._to_tensor(level).permute(2, 0, 1)[None] for level in encoding.feature_maps]
        results: list[list[Candidate]] = []
        for _, similar_prompts in groupby(prompts, _get_batch_key):
            for batch in batched(similar_prompts, PROMPT_BATCH_SIZES[self.device]):
                tokens = self._to_tensor(np.stack([_list_tokens(prompt, encoding.region) for prompt in batch]))
                previous = [prompt.previous_logits for prompt in batch if prompt.previous_logits is not None]
                mask_logits = self._to_tensor(np.stack(previous))[:, None] if previous else None
                with torch.no_grad():
                    logits, scores = decode_masks(self.model, maps, tokens[..., :2], tokens[..., 2].long(), mask_logits)
                for prompt, masks, mask_scores in zip(batch, logits.cpu().numpy(), scores.tolist(), strict=True):
                    candidates = [
                        Candidate(mask, score, encoding.region, encoding.image_size)
                        for mask, score in zip(masks, mask_scores, strict=True)
                    ]
                    results.append(_sort_candidates(prompt, candidates))
        return results

    def _to_tensor(self, array: Floats) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def _compile_encoder(model: Any, input_size: Size) -> Any:
    from siftlake.prompting.encoder_graph import build_encoder_graph  # a GPU host need not have OpenVINO
    from siftlake.ssl.openvino_runtime import runtime

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": get_core_count(),
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    return runtime.Core().compile_model(build_encoder_graph(model, input_size), "CPU", settings)


def _get_batch_key(prompt: Prompt) -> tuple[int, bool, bool]:
    return len(prompt.points), prompt.box is None, prompt.previous_logits is None


def _list_tokens(prompt: Prompt, region: Region) -> Floats:
    """Return a row (x, y, label) for each point of `prompt`, with x and y as fractions of `region`."""
    corners = [(*prompt.box[:2], BOX_START), (*prompt.box[2:], BOX_END)] if prompt.box else []
    clicks = [(x, y, POSITIVE if is_positive else NEGATIVE) for x, y, is_positive in prompt.points]
    tokens = np.array([*corners, *clicks, (0, 0, PADDING)], np.float32)
    tokens[:, :2] = (tokens[:, :2] - region[:2]) / np.subtract(region[2:], region[:2])
    return tokens


def _sort_candidates(prompt: Prompt, candidates: list[Candidate]) -> list[Candidate]:
    """SAM 2 trains its first mask on unambiguous prompts, and the other three on a single click."""
    single, alternatives = candidates[0], sorted(candidates[1:], key=lambda candidate: -candidate.score)
    is_ambiguous = prompt.box is None and len(prompt.points) == 1
    return [*alternatives, single] if is_ambiguous else [single, *alternatives]
