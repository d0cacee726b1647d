"""The generation methods, and the schedule of images to generate: their classes, sources and seeds."""

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

BATCH_SIZE = 16


@dataclass(frozen=True)
class GenerationMethod:
    """The field names are stored in each fill's `settings`."""

    name: str
    strength: float  # the noise added to a source; 1 is pure noise, and 0 means that no diffusion model is used
    blend: float = 0  # the weight of a second source
    inpaints: bool = False  # whether part of the source is preserved
    adapts: bool = False  # whether a LoRA adapter is trained for each class
    pastes: bool = False  # whether objects are pasted into other images, and only their seams are regenerated
    restyles: bool = False  # whether the sources are renders, which a model of the real images regenerates

    @property
    def uses_diffusion(self) -> bool:
        return self.strength > 0

    @property
    def keeps_geometry(self) -> bool:
        """Whether it yields valid boxes and masks."""
        return self.inpaints or self.pastes or self.restyles or not self.uses_diffusion

    @property
    def supports_trial(self) -> bool:
        """Whether an image depends on one real source only, so that a trial can apply the method to any class."""
        return not (self.blend or self.adapts or self.restyles)


METHODS = {
    method.name: method
    for method in (
        GenerationMethod("augment", 0),
        GenerationMethod("img2img", 0.15),
        GenerationMethod("inpaint", 0.5, inpaints=True),
        GenerationMethod("interpolate", 0.25, blend=0.3),
        GenerationMethod("lora", 0.6, adapts=True),
        GenerationMethod("paste", 0.1, pastes=True),
    )
}
RESTYLE_METHOD = GenerationMethod("restyle", 0.15, restyles=True)
CLASS_METHOD_NAMES = ("img2img", "augment")  # the default candidates for class labels


class GenerationRequest(NamedTuple):
    number: int  # unique within a run
    label: str
    source_row: int
    blend_row: int  # another source of the same class, if the class has one
    seed: int
    variant: int  # the number of earlier requests with this class and `source_row`


def compute_class_deficits(class_counts: Mapping[str, int], target_count: int | None) -> dict[str, int]:
    """Return how many images each class needs to reach `target_count`, which defaults to the mean class size."""
    target_count = target_count or round(sum(class_counts.values()) / len(class_counts))
    return {label: target_count - count for label, count in class_counts.items() if count < target_count}


def plan_batches(
    rows_by_class: Mapping[str, Sequence[int]], request_counts: Mapping[str, int], seed: int
) -> Iterator[list[GenerationRequest]]:
    """Yield single-class batches that total `request_counts`, using each class's source rows round-robin.

    The next batch is always of the least complete class, so an early stop leaves the classes in proportion.
    """
    rng = np.random.default_rng(seed)
    request_numbers = itertools.count()
    shuffled_rows = {label: rng.permutation(rows_by_class[label]).tolist() for label in request_counts}
    heap = sorted((0.0, 0, label) for label in request_counts)  # (completed fraction, completed count, class)
    while heap:
        _, start, label = heapq.heappop(heap)
        rows = shuffled_rows[label]
        end = min(start + BATCH_SIZE, request_counts[label])
        yield [
            GenerationRequest(
                number=next(request_numbers),
                label=label,
                source_row=rows[index % len(rows)],
                blend_row=rows[(index + rng.integers(1, max(2, len(rows)))) % len(rows)],
                seed=int(rng.integers(2**62)),
                variant=index // len(rows),
            )
            for index in range(start, end)
        ]
        if end < request_counts[label]:
            heapq.heappush(heap, (end / request_counts[label], end, label))
