"""Self-supervised methods. Each supplies its crops, heads and loss. The heads and SwAV's loss come from lightly."""

import copy
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from lightly.loss import NegativeCosineSimilarity, SwaVLoss
from lightly.models import modules
from lightly.utils import dist
from torch import Tensor, nn
from torch.nn.functional import normalize

from siftlake.engine.devices import disable_autocast

HIDDEN_DIM = 512
PROJECTION_DIM = 128
DEFAULT_TEMPERATURE = 0.2

type EncodeFunction = Callable[[Tensor], Tensor]


class CropConfig(NamedTuple):
    view_count: int  # per image
    relative_size: float  # as a fraction of the encoder's input size
    area_range: tuple[float, float]  # as fractions of the image


class SelfSupervisedMethod(nn.Module):
    """The heads and the loss of one method.

    `forward(encode, views)` returns the loss. `views` has one batch per item of `get_crop_configs`.
    """

    @classmethod
    def get_crop_configs(cls, min_crop_area: float) -> list[CropConfig]:
        return [CropConfig(2, 1.0, (min_crop_area, 1.0))]

    def enter_phase(self, schedule_fraction: float) -> Hashable:
        """Set the attributes that `forward` branches on, and return them."""
        return None

    def get_chance_loss(self, batch_size: int) -> float:
        """Return the loss of an encoder that cannot distinguish the images of a batch."""
        return math.log(2 * batch_size - 1)

    def collect_metrics(self) -> dict[str, float]:
        """Return the method's own collapse indicators since the previous call."""
        return {}

    def before_step(self, backbone: nn.Module, schedule_fraction: Tensor) -> None:
        """A hook that runs after the backward pass and before the optimiser step."""


def _compute_in_fp32(loss_function: Callable[..., Tensor], outputs: Tensor, *arguments: Any) -> Tensor:
    with disable_autocast(outputs.device):
        return loss_function(outputs.float(), *arguments)


class ContrastiveLoss(nn.Module):
    """NT-Xent over the samples of all processes. Unlike lightly's, it has no Boolean index, which would synchronise."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the loss of classifying each row of (n, dim) `first` as the same row of `second`, and vice versa."""
        queries = normalize(torch.cat([first, second]))
        keys = torch.cat(dist.gather(queries)) if dist.world_size() > 1 else queries
        own_columns = torch.arange(len(queries), device=queries.device) + dist.rank() * len(queries)
        logits = (queries @ keys.T / self.temperature).scatter(1, own_columns[:, None], -torch.inf)
        return nn.functional.cross_entropy(logits, own_columns.roll(len(first)))


class SimCLR(SelfSupervisedMethod):
    """Chen et al., arXiv 2002.05709."""

    def __init__(self, backbone: nn.Module, feature_dim: int, image_count: int) -> None:
        super().__init__()
        self.head = modules.SimCLRProjectionHead(feature_dim, HIDDEN_DIM, PROJECTION_DIM)
        self.loss = ContrastiveLoss(DEFAULT_TEMPERATURE)

    def forward(self, encode: EncodeFunction, views: list[Tensor]) -> Tensor:
        return _compute_in_fp32(lambda projections: self.loss(*projections.chunk(2)), self.head(encode(views[0])))


class NNCLR(SimCLR):
    """SimCLR with nearest neighbours as additional positives, after Dwibedi et al., arXiv 2104.14548.

    A long SimCLR run separates every image from every other, which disperses the classes.
    """

    NEIGHBOUR_COUNT = 20
    MAX_QUEUE_LENGTH = 16384
    TEMPERATURE = 0.3  # a lower value disperses a class, and a higher one merges similar classes
    NEIGHBOUR_START_FRACTION = 0.15  # of the schedule
    queue: Tensor

    def __init__(self, backbone: nn.Module, feature_dim: int, image_count: int) -> None:
        super().__init__(backbone, feature_dim, image_count)
        self.loss = ContrastiveLoss(self.TEMPERATURE)
        self.register_buffer("queue", torch.zeros(min(image_count, self.MAX_QUEUE_LENGTH), PROJECTION_DIM))
        self.uses_neighbours = False

    def enter_phase(self, schedule_fraction: float) -> Hashable:
        self.uses_neighbours = schedule_fraction >= self.NEIGHBOUR_START_FRACTION
        return self.uses_neighbours

    def forward(self, encode: EncodeFunction, views: list[Tensor]) -> Tensor:
        return _compute_in_fp32(self._compute_loss, self.head(encode(views[0])))

    def _compute_loss(self, projections: Tensor) -> Tensor:
        first, second = normalize(projections).chunk(2)
        loss: Tensor = self.loss(first, second)
        if self.uses_neighbours:
            loss = loss + 2 * self.loss(self._sample_neighbours(first), second)
            loss = loss + 2 * self.loss(self._sample_neighbours(second), first)
            loss = loss / 5
        self.queue.copy_(torch.cat([first.detach(), self.queue])[: len(self.queue)])
        return loss

    @torch.no_grad()
    def _sample_neighbours(self, embeddings: Tensor) -> Tensor:
        """Return, for each row of `embeddings`, a random one of its nearest neighbours in the queue."""
        neighbour_count = max(1, min(self.NEIGHBOUR_COUNT, len(self.queue) // 50))
        neighbours = (embeddings @ self.queue.T).topk(neighbour_count).indices
        return self.queue[neighbours.gather(1, torch.randint_like(neighbours[:, :1], neighbour_count))[:, 0]]


class SwAV(SelfSupervisedMethod):
    """Caron et al., arXiv 2006.09882. The queue allows a batch size below the number of prototypes."""

    LOCAL_CROP_COUNT = 4
    PROTOTYPE_FREEZE_FRACTION = 0.05  # of the schedule
    QUEUE_START_FRACTION = 0.15  # of the schedule
    queue: Tensor
    assignment_counts: Tensor  # how often each prototype was the nearest one

    def __init__(self, backbone: nn.Module, feature_dim: int, image_count: int) -> None:
        super().__init__()
        self.prototype_count = min(3000, max(16, image_count // 32))
        self.head = modules.SwaVProjectionHead(feature_dim, HIDDEN_DIM, PROJECTION_DIM)
        self.prototypes = modules.SwaVPrototypes(PROJECTION_DIM, self.prototype_count)
        self.loss = SwaVLoss(sinkhorn_gather_distributed=True)
        self.register_buffer("queue", torch.zeros(2, 4 * self.prototype_count, PROJECTION_DIM))
        self.register_buffer("assignment_counts", torch.zeros(self.prototype_count))
        self.has_frozen_prototypes, self.uses_queue = True, False

    def enter_phase(self, schedule_fraction: float) -> Hashable:
        self.has_frozen_prototypes = schedule_fraction < self.PROTOTYPE_FREEZE_FRACTION
        self.uses_queue = schedule_fraction >= self.QUEUE_START_FRACTION
        return self.has_frozen_prototypes, self.uses_queue

    @classmethod
    def get_crop_configs(cls, min_crop_area: float) -> list[CropConfig]:
        local_crops = CropConfig(cls.LOCAL_CROP_COUNT, 0.5, (min_crop_area / 2, 2 * min_crop_area))
        return [*super().get_crop_configs(min_crop_area), local_crops]

    def get_chance_loss(self, batch_size: int) -> float:
        return math.log(self.prototype_count)

    def forward(self, encode: EncodeFunction, views: list[Tensor]) -> Tensor:
        projections = self.head(torch.cat([encode(crops) for crops in views]))
        return _compute_in_fp32(self._compute_loss, projections, len(views[0]) // 2)

    def _compute_loss(self, projections: Tensor, batch_size: int) -> Tensor:
        self.prototypes.normalize()
        embeddings = normalize(projections, dim=1).view(-1, batch_size, PROJECTION_DIM)
        scores = self.prototypes(embeddings)
        with torch.no_grad():
            queue_scores = list(self.prototypes(self.queue)) if self.uses_queue else None
            self.queue.copy_(torch.cat([embeddings[:2], self.queue], dim=1)[:, : self.queue.shape[1]])
            self.assignment_counts.index_add_(0, scores[0].argmax(dim=1), torch.ones(batch_size, device=scores.device))
        loss: Tensor = self.loss(list(scores[:2]), list(scores[2:]), queue_scores)
        return loss.squeeze()

    def before_step(self, backbone: nn.Module, schedule_fraction: Tensor) -> None:
        # The gradients are discarded because `requires_grad` cannot change during distributed training.
        if self.has_frozen_prototypes:
            self.prototypes.zero_grad()

    def collect_metrics(self) -> dict[str, float]:
        """Return `prototype_use`: the perplexity of the prototype assignments, as a fraction of its maximum."""
        total = self.assignment_counts.sum()
        perplexity = torch.special.entr(self.assignment_counts / total).sum().exp()
        self.assignment_counts.zero_()
        return {"prototype_use": float(perplexity / total.clamp(max=self.prototype_count))}


class _MomentumTeacherMethod(SelfSupervisedMethod):
    """Compares each view's prediction with the other view's projection by a moving average of the network."""

    INITIAL_MOMENTUM = 0.99
    loss: nn.Module

    def __init__(self, backbone: nn.Module, head: nn.Module, predictor: nn.Module) -> None:
        super().__init__()
        self.head = head
        self.predictor = predictor
        self.teacher = copy.deepcopy(nn.Sequential(backbone, head)).requires_grad_(False)

    def forward(self, encode: EncodeFunction, views: list[Tensor]) -> Tensor:
        with torch.no_grad():
            targets = self.teacher(views[0]).float().chunk(2)
        return _compute_in_fp32(self._compute_symmetric_loss, self.predictor(self.head(encode(views[0]))), targets)

    def _compute_symmetric_loss(self, predictions: Tensor, targets: tuple[Tensor, ...]) -> Tensor:
        first, second = predictions.chunk(2)
        loss: Tensor = (self.loss(first, targets[1]) + self.loss(second, targets[0])) / 2
        return loss

    @torch.no_grad()
    def before_step(self, backbone: nn.Module, schedule_fraction: Tensor) -> None:
        student_weight = (1 - self.INITIAL_MOMENTUM) * (1 + torch.cos(math.pi * schedule_fraction)) / 2
        teacher_parameters: list[Tensor] = [*self.teacher.parameters()]
        differences = torch._foreach_sub([*backbone.parameters(), *self.head.parameters()], teacher_parameters)
        torch._foreach_mul_(differences, student_weight)
        torch._foreach_add_(teacher_parameters, differences)


class BYOL(_MomentumTeacherMethod):
    """Grill et al., arXiv 2006.07733. The loss is 1 minus the cosine similarity."""

    def __init__(self, backbone: nn.Module, feature_dim: int, image_count: int) -> None:
        head = modules.BYOLProjectionHead(feature_dim, 2 * HIDDEN_DIM, PROJECTION_DIM)
        predictor = modules.BYOLPredictionHead(PROJECTION_DIM, 2 * HIDDEN_DIM, PROJECTION_DIM)
        super().__init__(backbone, head, predictor)
        self.loss = NegativeCosineSimilarity()

    def forward(self, encode: EncodeFunction, views: list[Tensor]) -> Tensor:
        return 1 + super().forward(encode, views)

    def get_chance_loss(self, batch_size: int) -> float:
        return 1.0


class MoCo(_MomentumTeacherMethod):
    """MoCo v3: Chen, Xie and He, arXiv 2104.02057."""

    def __init__(self, backbone: nn.Module, feature_dim: int, image_count: int) -> None:
        head = modules.MoCoProjectionHead(feature_dim, 2 * HIDDEN_DIM, PROJECTION_DIM, num_layers=3, batch_norm=True)
        predictor = modules.MoCoProjectionHead(PROJECTION_DIM, 2 * HIDDEN_DIM, PROJECTION_DIM, batch_norm=True)
        super().__init__(backbone, head, predictor)
        self.loss = ContrastiveLoss(DEFAULT_TEMPERATURE)


# Each is constructed from the backbone, its feature dimension and the number of training images.
METHODS: dict[str, type[SwAV | SimCLR | BYOL | MoCo]] = {
    "swav": SwAV,
    "simclr": SimCLR,
    "nnclr": NNCLR,
    "byol": BYOL,
    "mocov3": MoCo,
}
