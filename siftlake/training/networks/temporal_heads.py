"""Video classifiers on frame embeddings, which also use the preceding frames or the optical flow."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from siftlake.arrays import Floats, Ints, Pixels, compute_balanced_weights
from siftlake.engine.devices import enter_inference_mode
from siftlake.engine.trainable_module import TrainableModule, TrainingState, ValidationResult
from siftlake.training.metrics.classification import compute_macro_f1

MOTION_DIM = 128
FLOW_INPUT_SIDE = 96  # of the greyscale frames; the flow is subsampled to half of it
LEARNING_RATE = 2e-3
INFERENCE_BATCH_SIZE = 256


def compute_optical_flow(previous_frame: Pixels, current_frame: Pixels) -> Floats:
    """Return the (2, height, width) Farneback flow between two square RGB frames, compressed by arcsinh."""
    size = (FLOW_INPUT_SIDE, FLOW_INPUT_SIDE)
    grey_frames = (
        cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)
        for rgb in (previous_frame, current_frame)
    )
    flow = cv2.calcOpticalFlowFarneback(*grey_frames, None, 0.5, 3, 11, 3, 5, 1.2, 0)  # type: ignore[call-overload]
    return np.asarray(np.arcsinh(flow[::2, ::2]).transpose(2, 0, 1), np.float16)


class TemporalHead(nn.Module):
    """Classifies the last frame of a clip from (n, frames, dim) embeddings and, optionally, optical flow.

    The last layer receives that frame's own embedding beside the motion features, so it can represent a linear probe.
    """

    frame_count: int  # the number of frames per clip
    uses_optical_flow: bool  # whether the head uses optical flow
    centre: Tensor  # the mean of the training embeddings
    radius: Tensor  # their standard deviation
    temperature: Tensor

    def __init__(self, dim: int, class_count: int) -> None:
        super().__init__()
        self.last = nn.Sequential(nn.Dropout(0.2), nn.Linear(dim + MOTION_DIM, class_count))
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("radius", torch.ones(()))
        self.register_buffer("temperature", torch.ones(()))

    def encode_motion(self, vectors: Tensor, flows: Tensor) -> Tensor:
        """Return (n, MOTION_DIM) features of each clip's motion."""
        raise NotImplementedError

    def forward(self, vectors: Tensor, flows: Tensor) -> Tensor:
        vectors = (vectors - self.centre) / self.radius
        logits: Tensor = self.last(torch.cat([vectors[:, -1], self.encode_motion(vectors, flows.float())], dim=1))
        return logits.float() / self.temperature

    def predict_probabilities(self, vectors: Floats, flows: Floats) -> Floats:
        """Return the (n, classes) probabilities of a batch of clips."""
        with enter_inference_mode(self, half=False) as device:
            logits = self(torch.tensor(vectors, device=device), torch.tensor(flows, device=device))
        return np.asarray(logits.softmax(dim=1).cpu().numpy())

    def save(self, directory: Path) -> None:
        """Write the weights that `load_temporal_head` reads."""
        directory.mkdir(exist_ok=True)
        weights = {name: value.cpu().contiguous().clone() for name, value in self.state_dict().items()}
        save_file(weights, directory / "head.safetensors")


class RecurrentHead(TemporalHead):
    """A GRU over the embeddings of five frames."""

    frame_count = 5
    uses_optical_flow = False

    def __init__(self, dim: int, class_count: int) -> None:
        super().__init__(dim, class_count)
        self.gru = nn.GRU(2 * dim, MOTION_DIM, batch_first=True)

    def encode_motion(self, vectors: Tensor, flows: Tensor) -> Tensor:
        # Frame-to-frame differences are an explicit input, because they are small relative to those between scenes.
        differences = vectors.diff(dim=1, prepend=vectors[:, :1])
        hidden_state: Tensor = self.gru(torch.cat([vectors, differences], dim=2))[1][0]
        return hidden_state


class TwoStreamHead(TemporalHead):
    """A small convolutional network over the optical flow between two frames."""

    frame_count = 2
    uses_optical_flow = True

    def __init__(self, dim: int, class_count: int) -> None:
        super().__init__(dim, class_count)
        layers: list[nn.Module] = []
        for in_channels, out_channels in ((2, 16), (16, 32), (32, MOTION_DIM // 2)):
            layers += [nn.Conv2d(in_channels, out_channels, 3, 2, 1), nn.BatchNorm2d(out_channels), nn.ReLU()]
        self.stream = nn.Sequential(*layers)

    def encode_motion(self, vectors: Tensor, flows: Tensor) -> Tensor:
        feature_map = self.stream(flows)
        return torch.cat([feature_map.mean(dim=(2, 3)), feature_map.amax(dim=(2, 3))], dim=1)


TEMPORAL_HEADS: dict[str, type[TemporalHead]] = {"gru": RecurrentHead, "flow": TwoStreamHead}


def load_temporal_head(directory: Path, architecture: str, class_count: int) -> TemporalHead:
    """Load the head that `TemporalHead.save` wrote to `directory`, in eval mode on the CPU."""
    weights = load_file(directory / "head.safetensors")
    head = TEMPORAL_HEADS[architecture](len(weights["centre"]), class_count)
    head.load_state_dict(weights)
    return head.eval()


class ClipDataset:
    """Clips of frame embeddings. `frame_indices` is (clips, frames) into `vectors`; `flows` has one row per clip."""

    def __init__(self, vectors: Floats, frame_indices: Ints, flows: Any = None) -> None:
        self.vectors = vectors
        self.frame_indices = frame_indices
        self.flows = flows

    def __getitem__(self, clip_indices: Ints) -> tuple[Floats, Floats]:
        flows = np.empty(0, np.float32) if self.flows is None else self.flows[clip_indices]
        return self.vectors[self.frame_indices[clip_indices]], flows

    def predict_probabilities(self, head: TemporalHead, clip_indices: Ints) -> Iterator[Floats]:
        """Yield the class probabilities that `head` predicts for each of `clip_indices`."""
        for start in range(0, len(clip_indices), INFERENCE_BATCH_SIZE):
            yield from head.predict_probabilities(*self[clip_indices[start : start + INFERENCE_BATCH_SIZE]])


class TemporalTrainingModule(TrainableModule):
    """Trains `head` on the first `train_count` of `clips`, and validates it on the others."""

    def __init__(self, head: TemporalHead, clips: ClipDataset, labels: Ints, train_count: int) -> None:
        super().__init__()
        self.head = head
        self.clips = clips
        self.labels = labels
        self.row_count = train_count
        self.sample_weights = compute_balanced_weights(labels[:train_count])
        train_vectors = torch.from_numpy(clips.vectors[clips.frame_indices[:train_count, -1]])
        mean = train_vectors.mean(dim=0)
        head.centre.copy_(mean)
        head.radius.copy_((train_vectors - mean).square().mean().sqrt().clamp(min=1e-6))

    def get_learning_rates(self) -> list[tuple[nn.Parameter, float]]:
        return [(parameter, LEARNING_RATE) for parameter in self.parameters()]

    def load_batch(self, indices: Ints, rng: np.random.Generator) -> tuple[Any, ...]:
        return tuple(map(torch.from_numpy, (*self.clips[indices], self.labels[indices], self.sample_weights[indices])))

    def forward(self, batch: list[Tensor], schedule_fraction: float) -> Tensor:
        vectors, flows, labels, weights = batch
        return (nn.functional.cross_entropy(self.head(vectors, flows), labels, reduction="none") * weights).mean()

    def predict_validation_set(self) -> Floats:
        """Return the (validation clips, classes) probabilities of the current head."""
        return np.array(list(self.clips.predict_probabilities(self.head, np.arange(self.row_count, len(self.labels)))))

    def run_validation(self, state: TrainingState, mean_loss: float) -> ValidationResult:
        if len(self.labels) == self.row_count:
            return ValidationResult({})
        macro_f1 = compute_macro_f1(self.labels[self.row_count :], self.predict_validation_set().argmax(axis=1))
        return ValidationResult({"val": macro_f1}, macro_f1)
