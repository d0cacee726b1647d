"""The validated content of one import, and the report of what in it could not be matched."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from siftlake.formats.annotations.schema import AnnotationProblem
from siftlake.training.runtime import Prediction


@dataclass
class ImportReport:
    """What the readers of one import find, apart from the predictions. `ImportPredictionsResult` has the meanings."""

    unmatched_images: list[AnnotationProblem] = field(default_factory=list)
    unnamed_classes: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    digest: Any = field(default_factory=hashlib.sha256)  # a running hash of the predictions


@dataclass(frozen=True, kw_only=True)
class PredictionSet:
    """One prediction for each of the distinct `sample_ids`. Masks are decoded on demand."""

    task: str
    format: str
    classes: list[str]  # distinct, and spelled as in the label set
    class_counts: Counter[str]  # the number of boxes, masks or samples that each class is predicted for
    sample_ids: list[str]
    load_prediction: Callable[[int], Prediction]  # by index into `sample_ids`; its labels index `classes`
    omits_empty_images: bool = False  # whether the format leaves out an image in which nothing was detected
