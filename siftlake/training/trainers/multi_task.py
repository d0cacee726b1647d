"""Multi-task training of one classifier on several label sets, and extraction of one classifier per label set."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from siftlake.engine.trainable_module import TrainingState, ValidationResult
from siftlake.training.metrics.classification import compute_macro_f1
from siftlake.training.networks.base import Network
from siftlake.training.networks.heads import ClassificationHead, InputSizes
from siftlake.training.trainers.fine_tuning_module import FineTuningModule
from siftlake.training.trainers.validation import predict_dataset


class MultiTaskHead(ClassificationHead):
    """A head over the concatenated classes of several label sets. `class_slices` selects each set's classes.

    A target has one class index per label set, with -1 where the sample has no label.
    """

    def __init__(self, channel_counts: list[int], class_slices: Sequence[slice], decoder: str) -> None:
        super().__init__(channel_counts, class_slices[-1].stop, decoder)
        self.class_slices = class_slices

    def compute_loss(
        self, logits: Tensor, targets: Tensor, sizes: InputSizes, class_frequencies: Tensor, loss_name: str
    ) -> Tensor:
        total = logits.new_zeros(())
        for labels, class_slice in zip(targets.T, self.class_slices, strict=True):
            local_labels = (labels - class_slice.start).clamp(min=-1)
            frequencies = class_frequencies[class_slice] / class_frequencies[class_slice].sum()
            loss = super().compute_loss(logits[:, class_slice], local_labels, sizes, frequencies, loss_name)
            total = total + loss
        return total


class MultiTaskFineTuningModule(FineTuningModule):
    """Fine-tuning of a `MultiTaskHead`. The validation score is the mean macro F1 over the label sets."""

    def run_validation(self, state: TrainingState, mean_loss: float) -> ValidationResult:
        if not self.val_dataset:
            return ValidationResult({})
        head = self.network.head
        assert isinstance(head, MultiTaskHead)
        predictions = predict_dataset(self.network, self.val_dataset, self.val_maps)
        probabilities = np.array([prediction.probabilities for prediction in predictions])
        f1_scores = []
        for labels, class_slice in zip(np.array(self.val_dataset.targets).T, head.class_slices, strict=True):
            is_labelled = labels >= 0
            if is_labelled.any():
                predicted = probabilities[is_labelled, class_slice].argmax(axis=1)
                f1_scores.append(compute_macro_f1(labels[is_labelled] - class_slice.start, predicted))
        score = float(np.mean(f1_scores))
        return ValidationResult({"val": score}, score)


def attach_multi_task_head(network: Any, class_slices: Sequence[slice]) -> None:
    """Replace the head of a configured classifier `network` with a new `MultiTaskHead`."""
    channel_counts = [shape[0] for shape in network.feature_map_shapes]
    network.head = MultiTaskHead(channel_counts, class_slices, network.decoder_name).to(network.head.temperature.device)


def extract_task_network(network: Network, class_slice: slice) -> Network:
    """Return a copy of the multi-task `network` that predicts only the classes in `class_slice`."""
    task_network = copy.deepcopy(network)
    head: Any = task_network.head
    output_layer = head.linear[-1]
    output_layer.weight = nn.Parameter(output_layer.weight.data[class_slice].clone())
    output_layer.bias = nn.Parameter(output_layer.bias.data[class_slice].clone())
    return task_network
