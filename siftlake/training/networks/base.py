"""The interface of trainable networks, its implementation for a timm encoder with a head, and tiled inference."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from siftlake.arrays import Pixels
from siftlake.engine.devices import disable_autocast, enter_inference_mode
from siftlake.engine.trainable_module import convert_to_float_images, normalise_images
from siftlake.ssl.backbone import Backbone
from siftlake.tasks import CLASSIFY, DETECT, INSTANCE, SEGMENT, TAG
from siftlake.training.networks.detection_head import DetectionHead
from siftlake.training.networks.heads import (
    ClassificationHead,
    DeepLabHead,
    Head,
    InputSizes,
    SegmentationHead,
    TagHead,
)
from siftlake.training.networks.instance_head import InstanceHead
from siftlake.training.networks.region_head import RegionHead
from siftlake.training.runtime import Array, ModelConfig, Size

# Task -> architecture -> constructor from the feature maps' channel counts, the class count and a key of DECODERS.
HEADS: dict[str, dict[str, Callable[[list[int], int, str], Head]]] = {
    CLASSIFY: {"light": ClassificationHead},
    TAG: {"light": TagHead},
    SEGMENT: {"light": SegmentationHead, "deeplabv3": DeepLabHead, "regions": RegionHead},
    DETECT: {"light": DetectionHead},
    INSTANCE: {"light": InstanceHead},
}
HEAD_LEARNING_RATE = 4e-3
CNN_LEARNING_RATE = 3e-4  # of a pretrained CNN's last layer
RETRAINING_RATES = 1e-3, 0.5  # that of the last layer, and the first layer's relative to it
FROZEN_STEM_FRACTION = 0.1  # of a pretrained CNN's layers; they are general, and the slowest to train
INFERENCE_PIXELS_PER_BATCH = {"cpu": 500_000, "cuda": 8_000_000}


class Network(nn.Module):
    """A network from image tiles to the outputs that `ModelConfig.decode_outputs` reads.

    In every method, `images` is (n, 3, height, width) from 0 to 1, and `feature_maps` is None or their cached maps.
    """

    supports_feature_cache = False  # whether the head can train on cached feature maps
    has_static_loss = False  # whether a CUDA graph can capture `compute_loss`
    supports_any_size = False  # whether it can train on views of another size than the tiles
    is_transformer = False  # whether it has attention layers
    retrains_encoder = False  # see `TrainingPlan`
    default_input_size = 224  # the default side of a square input

    def round_input_side(self, pixels: float) -> int:
        """Return the supported tile side that is closest to `pixels`."""
        raise NotImplementedError

    def skip_last_stage(self) -> None:
        """Omit the encoder's last stage if it can do without. Call it before `configure`."""

    def configure(self, config: ModelConfig) -> None:
        """Adapt the network to the tile size and the classes of `config`."""
        raise NotImplementedError

    def extract_feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return (n, channels, height, width) feature maps, shallowest first."""
        raise NotImplementedError

    def compute_loss(
        self,
        images: Tensor,
        feature_maps: list[Tensor] | None,
        targets: Tensor,
        class_frequencies: Tensor,
        loss_name: str,
    ) -> Tensor:
        """Return the training loss. `class_frequencies` sums to 1, and `loss_name` is "weighted" or "focal"."""
        raise NotImplementedError

    def compute_outputs(self, images: Tensor, feature_maps: list[Tensor] | None = None) -> tuple[Tensor, ...]:
        """Return the class probabilities, or a detector's scores and boxes and any mask outputs."""
        raise NotImplementedError

    def select_trainable_parameters(self, is_encoder_frozen: bool) -> list[tuple[nn.Parameter, float]]:
        """Enable gradients only for the parameters to train, and return those with their peak learning rates."""
        raise NotImplementedError

    def save(self, directory: Path) -> None:
        """Write the weights that `load_network` reads."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Run `compute_outputs` on uint8 (n, height, width, 3) pixels."""
        return self.compute_outputs(convert_to_float_images(images))


class EncoderHeadNetwork(Network):
    """A timm encoder with one of `HEADS`. `configure` creates the head, by default with the decoder that suits it."""

    supports_feature_cache = True
    has_static_loss = True

    def __init__(self, encoder: str, architecture: str) -> None:
        super().__init__()
        self.backbone = Backbone(encoder)
        self.supports_any_size = not self.backbone.has_fixed_size
        self.is_transformer = self.backbone.has_attention
        self.decoder_name: str | None = None  # a key of DECODERS
        self.architecture = architecture
        self.default_input_size = self.backbone.default_size

    def round_input_side(self, pixels: float) -> int:
        return self.backbone.round_input_side(pixels)

    def skip_last_stage(self) -> None:
        self.backbone.skip_last_stage()

    def configure(self, config: ModelConfig) -> None:
        self.backbone.set_shape(*config.tile)
        self.tile_size: Size = config.tile
        with enter_inference_mode(self, half=False) as device:
            feature_maps = self.extract_feature_maps(torch.zeros(1, 3, *config.tile, device=device))
        self.feature_map_shapes = [feature_map.shape[1:] for feature_map in feature_maps]
        channel_counts = [shape[0] for shape in self.feature_map_shapes]
        strides = [2 ** round(math.log2(config.tile[0] / shape[1])) for shape in self.feature_map_shapes]
        self.decoder_name = self.decoder_name or ("pyramid" if strides == [4, 8, 16, 32] else "pixel_branch")
        create_head = HEADS[config.task][self.architecture]
        self.head = create_head(channel_counts, len(config.classes), self.decoder_name).to(device)

    def extract_feature_maps(self, images: Tensor) -> list[Tensor]:
        spec = self.backbone.spec
        return self.backbone.extract_feature_maps(normalise_images(images, spec.mean, spec.std))

    def compute_loss(
        self,
        images: Tensor,
        feature_maps: list[Tensor] | None,
        targets: Tensor,
        class_frequencies: Tensor,
        loss_name: str,
    ) -> Tensor:
        logits = self._run_head(images, feature_maps)
        with disable_autocast(logits.device):
            sizes = InputSizes((images.shape[2], images.shape[3]), self.tile_size)
            return self.head.compute_loss(logits, targets, sizes, class_frequencies, loss_name)

    def compute_outputs(self, images: Tensor, feature_maps: list[Tensor] | None = None) -> tuple[Tensor, ...]:
        return self.head.compute_outputs(self._run_head(images, feature_maps), self.tile_size)

    def select_trainable_parameters(self, is_encoder_frozen: bool) -> list[tuple[nn.Parameter, float]]:
        backbone = self.backbone
        is_pretrained_cnn = not backbone.scratch and not self.is_transformer
        backbone.freeze(1 if is_encoder_frozen else FROZEN_STEM_FRACTION * is_pretrained_cnn)
        backbone.has_frozen_batch_norm = is_encoder_frozen or not (backbone.scratch or self.retrains_encoder)
        backbone.train()
        if self.retrains_encoder:
            encoder_rates = backbone.get_learning_rates(*RETRAINING_RATES)
        else:
            encoder_rates = backbone.get_learning_rates(
                CNN_LEARNING_RATE if is_pretrained_cnn else backbone.get_default_learning_rate()
            )
        return [*encoder_rates, *((parameter, HEAD_LEARNING_RATE) for parameter in self.head.parameters())]

    def save(self, directory: Path) -> None:
        self.backbone.save(directory / "encoder")
        weights = {name: value.cpu().contiguous() for name, value in self.head.state_dict().items()}
        metadata = {
            "decoder": str(self.decoder_name),
            "last_stage": "skipped" if self.backbone.skips_last_stage else "used",
        }
        save_file(weights, directory / "head.safetensors", metadata)

    def _run_head(self, images: Tensor, feature_maps: list[Tensor] | None) -> Tensor:
        feature_maps = feature_maps or self.extract_feature_maps(images)
        logits: Tensor = self.head(feature_maps, normalise_images(images, (0.5,) * 3, (0.25,) * 3))
        return logits.float()


def get_inference_batch_size(network: nn.Module, config: ModelConfig) -> int:
    """Return the number of tiles per inference batch on the device of `network`."""
    device_type = next(network.parameters()).device.type
    return max(1, INFERENCE_PIXELS_PER_BATCH[device_type] // (config.tile[0] * config.tile[1]))


def run_tiled_inference(
    network: nn.Module, config: ModelConfig, resized_images: Iterable[Pixels]
) -> Iterator[list[Array]]:
    """Yield, for each image of size `config.canvas`, the network's outputs stacked over the image's tiles."""

    def iterate_tile_outputs() -> Iterator[tuple[Array, ...]]:
        tiles = (tile for image in resized_images for tile in config.cut_tiles(image))
        for batch in batched(tiles, get_inference_batch_size(network, config)):
            with enter_inference_mode(network) as device:
                outputs = network(torch.from_numpy(np.stack(batch)).to(device))
            yield from unbatch_outputs(outputs)

    return group_outputs_by_image(iterate_tile_outputs(), config)


def unbatch_outputs(outputs: tuple[Tensor, ...]) -> Iterator[tuple[Array, ...]]:
    """Split batched tensors into one tuple of float32 arrays per tile."""
    return zip(*(output.float().cpu().numpy() for output in outputs), strict=True)


def group_outputs_by_image(tile_outputs: Iterable[tuple[Array, ...]], config: ModelConfig) -> Iterator[list[Array]]:
    """Stack the outputs of the consecutive tiles that belong to one image."""
    for image_outputs in batched(tile_outputs, len(config.get_tile_corners())):
        yield [np.stack(arrays) for arrays in zip(*image_outputs, strict=True)]
