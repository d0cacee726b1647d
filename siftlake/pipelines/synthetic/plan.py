"""The plan of a `fill` run: how many images to generate for each class, and from which samples."""

import math
from dataclasses import dataclass, replace

import polars as pl

from siftlake.errors import SiftlakeError, format_names
from siftlake.formats.annotations.schema import VOID_NAMES
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.dataset_scope import load_samples
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool, load_pool
from siftlake.pipelines.datasets.image_loading import attach_uris
from siftlake.pipelines.datasets.object_corrections import load_object_verdicts
from siftlake.pipelines.models.targets import Targets, attach_target_classes, list_class_occurrences
from siftlake.pipelines.training.training_data import TrainingData
from siftlake.synthetic.augmentation import MAX_VARIANTS_PER_SOURCE
from siftlake.synthetic.requests import GenerationMethod, GenerationRequest, compute_class_deficits
from siftlake.tasks import TASK_SPECS

ATTEMPTS_PER_IMAGE = 1.5  # the filter rejects some attempts, and some images have no space to paste in
MAX_LORA_SOURCES = 64  # per class
MAX_FILLS = 50_000


@dataclass(frozen=True)
class GenerationPlan:
    task: str
    label_set: str
    method: GenerationMethod
    source_snapshot: Snapshot  # of the data set that holds the sources
    sources: EmbeddingPool  # with `uris`
    targets: Targets  # aligned with the rows of `sources`
    real_samples: pl.DataFrame  # the real training images, labelled or not, with `uris`
    rows_by_class: dict[str, list[int]]  # rows of `sources`
    deficits: dict[str, int]  # class -> the number of fills that it needs

    @property
    def pastes_objects(self) -> bool:
        """Whether objects are pasted into other images, which is also how boxes and masks are augmented."""
        return TASK_SPECS[self.task].is_spatial and (self.method.pastes or not self.method.uses_diffusion)

    @property
    def is_filtered(self) -> bool:
        """Whether the diffusion model changes enough of an image to need the filter."""
        return self.method.uses_diffusion and not self.pastes_objects

    def count_attempts(self) -> dict[str, int]:
        """Return the maximum number of images to generate for each class."""
        if self.method.restyles:
            return self.deficits
        if self.method.uses_diffusion or self.pastes_objects:
            return {label: math.ceil(ATTEMPTS_PER_IMAGE * deficit) for label, deficit in self.deficits.items()}
        return {label: MAX_VARIANTS_PER_SOURCE * len(self.rows_by_class[label]) for label in self.deficits}

    def get_source_rows(self, request: GenerationRequest) -> list[int]:
        """Return the rows that the image is generated from. It takes its size and labels from the first."""
        return [request.source_row, request.blend_row] if self.method.blend else [request.source_row]

    def get_class_index(self, label: str) -> int:
        return self.targets.class_indices[label]

    def list_lora_training_ids(self) -> list[str]:
        """Return the ids of the samples that the method trains its per-class adapters on, if it has any."""
        if not self.method.adapts:
            return []
        return (
            self.sources.samples["id"].gather([row for rows in self.rows_by_class.values() for row in rows]).to_list()
        )


def count_training_images(data: TrainingData) -> dict[str, int]:
    """Return the number of real training images that contain each class."""
    labels = list_class_occurrences(data.train_samples.filter(~pl.col("synthetic")), data.task, background=False)
    return dict(labels.value_counts().sort(labels.name).iter_rows())


def plan_fills(
    snapshot: Snapshot, data: TrainingData, method: GenerationMethod, per_class: int | None
) -> GenerationPlan:
    """Plan to bring every class to `per_class` images, using its real training images as sources.

    An image with an object that `clean` withholds or corrects is no source, since its annotation would be copied.
    """
    is_suspect = pl.col("id").is_in(load_object_verdicts(snapshot, data.label_set)["sample_id"].implode())
    sources = data.pool.select_samples(data.train_samples.filter(~pl.col("synthetic"), ~is_suspect))
    deficits = compute_class_deficits(count_training_images(data), per_class)
    if (fill_count := sum(deficits.values())) > MAX_FILLS:
        raise SiftlakeError(
            f"This would generate {fill_count:,} images, and the limit is {MAX_FILLS:,}. Lower --per-class."
        )
    occurrences = sources.samples.with_row_index("row").explode("classes", empty_as_null=False)
    max_sources = MAX_LORA_SOURCES if method.adapts else None
    rows_by_class = {label: occurrences.filter(classes=label)["row"].to_list()[:max_sources] for label in deficits}
    deficits = {label: deficit for label, deficit in deficits.items() if rows_by_class[label]}
    return _build_plan(snapshot, snapshot, data, method, sources, rows_by_class, deficits)


def plan_restyling(
    snapshot: Snapshot, renders: Snapshot, data: TrainingData, method: GenerationMethod
) -> GenerationPlan:
    """Plan one image per labelled training sample of `renders`, counted under the sample's rarest class.

    A render is omitted if it contains a class that the real training data does not have.
    """
    real_counts = count_training_images(data)
    samples = load_samples(renders, data.label_set).filter(
        pl.col("split").fill_null("train") == "train", ~pl.col("withheld")
    )
    samples = attach_target_classes(renders, samples, data.task, data.label_set)
    labels = pl.col("classes").list.eval(pl.element().filter(~pl.element().str.to_lowercase().is_in(VOID_NAMES)))
    samples = samples.filter(labels.list.len() > 0, labels.list.set_difference(list(real_counts)).list.len() == 0)
    sources = load_pool(renders, samples.head(MAX_FILLS), data.pool.encoder)
    if not sources:
        raise SiftlakeError(
            f"No training image of {renders.dataset!r} has {TASK_SPECS[data.task].description} of "
            f"{format_names(real_counts)} and an embedding from {data.pool.encoder}. "
            "Embed it with that encoder; `siftlake classes --rename` maps its classes."
        )
    rows_by_class: dict[str, list[int]] = {}
    for row, classes in enumerate(sources.samples["classes"]):
        rarest_class = min(classes, key=lambda label: real_counts.get(label, math.inf))
        rows_by_class.setdefault(rarest_class, []).append(row)
    deficits = {label: len(rows) for label, rows in rows_by_class.items()}
    return _build_plan(snapshot, renders, data, method, sources, rows_by_class, deficits)


def _build_plan(
    snapshot: Snapshot,
    source_snapshot: Snapshot,
    data: TrainingData,
    method: GenerationMethod,
    sources: EmbeddingPool,
    rows_by_class: dict[str, list[int]],
    deficits: dict[str, int],
) -> GenerationPlan:
    targets = Targets.load(source_snapshot, sources.samples, data.task, data.label_set, data.classes, background=False)
    return GenerationPlan(
        task=data.task,
        label_set=data.label_set,
        method=method,
        source_snapshot=source_snapshot,
        sources=replace(sources, samples=attach_uris(source_snapshot, sources.samples)),
        targets=targets,
        real_samples=attach_uris(snapshot, data.pool.samples.filter("trainable", ~pl.col("synthetic"))),
        rows_by_class=rows_by_class,
        deficits=deficits,
    )
