"""The result of one training stage."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StageResult:
    """One stage of training, such as a linear probe or the head of a network."""

    name: str  # what the stage trained
    val: float | None  # macro F1, mIoU or the mean of the two mAPs on the validation split; None without one
    kept: bool  # False if the stage did not improve the validation score and its weights were discarded
    epochs: float = 0  # passes over the training set
    seconds: float = 0  # spent on gradient steps, and on the feature maps that they use
    resumed: bool = False  # whether the stage resumed from a checkpoint
    curve: list[dict[str, float]] = field(default_factory=list)  # the learning curve, one row per validation
