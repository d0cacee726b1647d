"""Trains the classifiers of a label-noise study. Neither uses clean labels for validation."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from siftlake import defaults
from siftlake.arrays import Floats, Ints
from siftlake.devices import resolve_device
from siftlake.errors import SiftlakeError
from siftlake.tasks import CLASSIFY
from siftlake.training.runtime import ModelConfig
from siftlake.training.trainers.linear_probe import fit_probe

if TYPE_CHECKING:
    from siftlake.engine.memmap_array import MemmapArray

BATCH_SIZE = 32


def fit_probe_and_predict(
    train_vectors: Floats, labels: Ints, groups: Ints, val_vectors: Floats, class_count: int, seed: int
) -> Floats:
    """Fit a linear probe, and return its probabilities for `val_vectors`, with shape (samples, class_count).

    A class that is absent from `labels` has probability 0.
    """
    present_classes, dense_labels = np.unique(labels, return_inverse=True)
    probe = fit_probe(train_vectors, dense_labels, groups, seed)
    probabilities = np.zeros((len(val_vectors), class_count), np.float32)
    probabilities[:, present_classes] = probe.predict_probabilities(val_vectors)
    return probabilities


def fine_tune_and_predict(
    encoder_source: str,
    load_images: "Callable[[ModelConfig], MemmapArray]",
    train_indices: Ints,
    labels: Ints,
    val_indices: Ints,
    *,
    class_count: int,
    from_scratch: bool,
    epochs: int,
    size: int | None,
    device: str,
    seed: int,
    checkpoint_path: Path,
) -> Floats:
    """Fine-tune every layer of an encoder, and return its probabilities with shape (val samples, class_count).

    `load_images` returns all images resized for a model configuration, and both index arrays refer to its rows.
    Training lasts exactly `epochs`: early stopping needs clean validation labels, which a noisy data set lacks.
    """
    # These imports defer PyTorch, which a study of linear probes does not need.
    from siftlake.engine.devices import DeviceConfig, translate_memory_errors, use_seed
    from siftlake.engine.trainable_module import Schedule
    from siftlake.engine.trainer import fit_module
    from siftlake.training.data.dataset import ResizedImageDataset
    from siftlake.training.data.view_loader import ViewLoader
    from siftlake.training.networks.base import EncoderHeadNetwork, run_tiled_inference
    from siftlake.training.trainers.fine_tuning_module import FineTuningModule

    with use_seed(seed), translate_memory_errors("Pass a smaller --size."):
        network = EncoderHeadNetwork(encoder_source, defaults.ARCHITECTURE)
        network.backbone.scratch = from_scratch
        input_side = network.round_input_side(size or network.default_input_size)
        config = ModelConfig.create_square(CLASSIFY, [str(index) for index in range(class_count)], input_side)
        network.configure(config)

        images = load_images(config)
        train_dataset = ResizedImageDataset(config, images.select_rows(train_indices), labels.tolist(), labels)
        loader = ViewLoader(train_dataset, config.tile)
        module = FineTuningModule(network, loader, None, defaults.LOSS)
        schedule = Schedule(
            epochs * loader.views_per_epoch / module.row_count, BATCH_SIZE, seed=seed, validation_count=1
        )
        checkpoint_path.unlink(missing_ok=True)  # it belongs to the previous trial
        failure = fit_module(module, schedule, DeviceConfig(resolve_device(device)), checkpoint_path, "").failure
        if failure:
            raise SiftlakeError(f"Training failed: {failure}. Omit --epochs, or try another --encoder.")
        outputs = run_tiled_inference(network, config, (images[index] for index in val_indices))
        return np.array([image_outputs[0][0] for image_outputs in outputs])
