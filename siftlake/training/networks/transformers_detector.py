"""A pretrained detector from transformers, such as DETR, adapted to new classes."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from siftlake.engine.devices import enter_inference_mode
from siftlake.engine.trainable_module import normalise_images
from siftlake.errors import SiftlakeError, get_first_line
from siftlake.ssl.transformers_models import load_pretrained
from siftlake.training.networks.base import Network
from siftlake.training.runtime import ModelConfig

BACKBONE_LEARNING_RATE = 1e-5
CLASSIFIER_LEARNING_RATE = 1e-3
DEFAULT_LEARNING_RATE = 5e-5
CLASSIFIER_NAME_PARTS = ("class", "score_head")  # of the parameters that are re-initialised for new classes
SIDE_MULTIPLE = 32
MIN_SIDE_CANDIDATES = range(64, 641, SIDE_MULTIPLE)


class TransformersDetector(Network):
    """The object detector with the hub name or directory `name`."""

    is_transformer = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.processor = self._load_pretrained("AutoImageProcessor")
        self.model = self._load_model()
        is_normalised = getattr(self.processor, "do_normalize", True)
        self.mean = tuple(self.processor.image_mean) if is_normalised else (0.0,) * 3
        self.std = tuple(self.processor.image_std) if is_normalised else (1.0,) * 3

    def round_input_side(self, pixels: float) -> int:
        return max(self.min_side, SIDE_MULTIPLE * round(pixels / SIDE_MULTIPLE))

    @cached_property
    def min_side(self) -> int:
        """The smallest side that the model accepts.

        A two-stage detector such as RT-DETR selects its queries among the positions of its feature maps, and so needs
        at least as many positions. The configurations have no uniform description of the strides, so sides are tried.
        """
        for side in MIN_SIDE_CANDIDATES:
            try:
                with enter_inference_mode(self, half=False) as device:
                    self.model(torch.zeros(1, 3, side, side, device=device))
            except (RuntimeError, ValueError) as error:
                cause = get_first_line(error)
            else:
                return side
        raise SiftlakeError(f"The detector {self.name!r} failed on every image size up to {side} px: {cause}")

    def configure(self, config: ModelConfig) -> None:
        self.tile_size = config.tile
        self.class_count = len(config.classes)
        id2label = dict(enumerate(config.classes))
        if self.model.config.id2label != id2label:
            label2id = {label: index for index, label in id2label.items()}
            options = {"id2label": id2label, "label2id": label2id, "ignore_mismatched_sizes": True}
            self.model = self._load_model(**options).to(self.model.device)

    def extract_feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return downsampled pixels, because transformers has no uniform interface to a detector's feature maps."""
        return [nn.functional.pixel_unshuffle(nn.functional.avg_pool2d(images, 4), 4)]

    def compute_loss(
        self,
        images: Tensor,
        feature_maps: list[Tensor] | None,
        targets: Tensor,
        class_frequencies: Tensor,
        loss_name: str,
    ) -> Tensor:
        scale = torch.tensor(self.tile_size[::-1] * 2, device=images.device)
        labels = []
        for target in targets:
            objects = target[(target[:, 4] >= 0) & (target[:, 5] == 0)]
            boxes = box_convert(objects[:, :4] / scale, "xyxy", "cxcywh")
            labels.append({"class_labels": objects[:, 4].long(), "boxes": boxes})
        loss: Tensor = self.model(normalise_images(images, self.mean, self.std), labels=labels).loss
        return loss

    def compute_outputs(self, images: Tensor, feature_maps: list[Tensor] | None = None) -> tuple[Tensor, ...]:
        """Detectors with a "no object" class use a softmax, and the others a sigmoid."""
        outputs = self.model(normalise_images(images, self.mean, self.std))
        logits = outputs.logits.float()
        scores = logits.softmax(dim=2)[..., :-1] if logits.shape[2] > self.class_count else logits.sigmoid()
        return scores, box_convert(outputs.pred_boxes.float(), "cxcywh", "xyxy")

    def select_trainable_parameters(self, is_encoder_frozen: bool) -> list[tuple[nn.Parameter, float]]:
        parameters = dict(self.model.named_parameters())
        for name, parameter in parameters.items():
            parameter.requires_grad_(not is_encoder_frozen or "backbone" not in name)
        return [(weight, _get_learning_rate(name)) for name, weight in parameters.items() if weight.requires_grad]

    def save(self, directory: Path) -> None:
        self.model.to("cpu", memory_format=torch.contiguous_format).save_pretrained(directory)
        self.processor.save_pretrained(directory)

    def _load_model(self, **options: Any) -> Any:
        """Load the weights in fp32. By default they keep the checkpoint's dtype, which may have 16 bits."""
        return self._load_pretrained("AutoModelForObjectDetection", dtype=torch.float32, **options)

    def _load_pretrained(self, class_name: str, **options: Any) -> Any:
        try:
            return load_pretrained(class_name, self.name, **options)
        except Exception as error:  # the hub client, the file readers and transformers raise different exception types
            raise SiftlakeError(
                f"Could not load the detector {self.name!r}: {get_first_line(error).partition('. ')[0]}. "
                "--architecture takes 'light', or the hub name or directory of a transformers detector."
            ) from error


def _get_learning_rate(parameter_name: str) -> float:
    if "backbone" in parameter_name:
        return BACKBONE_LEARNING_RATE
    is_classifier = any(part in parameter_name for part in CLASSIFIER_NAME_PARTS)
    return CLASSIFIER_LEARNING_RATE if is_classifier else DEFAULT_LEARNING_RATE
