"""The samples that a model is trained and scored on, and the checks and warnings about them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import polars as pl

from siftlake import defaults
from siftlake.errors import NotEnoughLabelsError, format_names
from siftlake.lake.queries import get_active_encoder
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.annotation_loading import load_classes
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS, build_selection_filter, load_samples
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool, require_pool
from siftlake.pipelines.datasets.object_corrections import load_object_verdicts
from siftlake.pipelines.datasets.usability import drop_unusable, load_withheld_ids
from siftlake.pipelines.models.exposure import find_exposed_held_out, is_exposed
from siftlake.pipelines.models.fitted_images import (
    list_images,
    load_encoder_images,
    load_generator_images,
    merge_images,
)
from siftlake.pipelines.models.targets import attach_target_classes, list_class_occurrences
from siftlake.pipelines.training.linear_probe import require_two_classes
from siftlake.pipelines.training.outline_counts import require_outlines
from siftlake.tasks import TASK_SPECS

MIN_ANNOTATED_IMAGES = 4  # with tags, boxes or a mask, in the training split


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """The training and held-out samples of one task and label set. Both frames come from `attach_target_classes`."""

    task: str
    label_set: str
    background: bool  # whether the void pixels of masks are a class
    selected_samples: pl.DataFrame  # labelled or not
    embedded_pool: EmbeddingPool | None  # those of them that have an embedding; None if the data set has no encoder
    train_samples: pl.DataFrame
    holdout_samples: pl.DataFrame  # the real val and test samples with ground truth, except the exposed ones
    classes: list[str]
    majority_class: str
    leak_count: int  # labelled training samples that are duplicates of held-out ones
    withheld_count: int  # suspect labels or objects that `clean` excludes from training
    unembedded_count: int = 0  # labelled samples without an embedding, which therefore have no split
    exposed_count: int = 0  # labelled val and test samples in a group that the model or its encoder is fitted on
    dropped_fill_count: int = 0  # generated images whose generator was fitted on a group that is now held out

    @property
    def pool(self) -> EmbeddingPool:
        """`embedded_pool`, which exists unless the data was loaded with `allows_unembedded`."""
        assert self.embedded_pool
        return self.embedded_pool

    @property
    def val_samples(self) -> pl.DataFrame:
        """The rows of `holdout_samples` in the val split."""
        return self.holdout_samples.filter(split="val")

    def exclude_exposed(self, snapshot: Snapshot, fitted_images: pl.DataFrame) -> "TrainingData":
        """Return a copy without the held-out samples that share a group with one of `fitted_images`."""
        if self.holdout_samples.is_empty():
            return self
        unexposed = self.holdout_samples.filter(~is_exposed(snapshot, fitted_images))
        exposed_count = self.exposed_count + len(self.holdout_samples) - len(unexposed)
        return replace(self, holdout_samples=unexposed, exposed_count=exposed_count)

    def build_notes(self) -> list[str]:
        """Return warnings about excluded samples, and about classes that cannot be trained or scored."""
        notes = []
        if self.unembedded_count:
            notes.append(
                f"{self.unembedded_count:,} labelled samples were left out until `siftlake embed` has seen them."
            )
        if self.exposed_count:
            notes.append(
                f"{self.exposed_count:,} val and test samples were not scored: the model or its pretrained encoder was "
                "fitted on their groups. If your files' splits cut through groups, run `siftlake split --redraw`; "
                "if the encoder predates the splits, run `siftlake pretrain` again."
            )
        if self.dropped_fill_count:
            notes.append(
                f"{self.dropped_fill_count:,} generated images were not used: their generator was fitted on groups "
                "that are now in val or test. Run `siftlake fill` again."
            )
        for split in HOLDOUT_SPLITS:
            notes += self._describe_missing_classes(split)
        if self.val_samples.is_empty() and not self.exposed_count:
            notes.append(
                "No val sample has a label, so nothing could be checked or tuned. "
                "`siftlake select --where \"split = 'val'\"` queues some."
            )
        return notes

    def _describe_missing_classes(self, split: str) -> Iterator[str]:
        samples = self.holdout_samples.filter(split=split)
        split_classes = set(list_class_occurrences(samples, self.task, self.background))
        if untrained := sorted(split_classes - set(self.classes)):
            yield (
                f"Classes that occur in {split} but not in train count as errors: {format_names(untrained)}. "
                "Label some of them in train."
            )
        if len(samples) and (unscored := sorted(set(self.classes) - split_classes)):
            yield (
                f"The {split} score does not cover the classes that {split} lacks: {format_names(unscored)}. "
                f"Label more of {split}, or reassign the splits with `siftlake split --redraw`."
            )


def check_labels(snapshot: Snapshot, samples: pl.DataFrame, task: str, label_set: str) -> None:
    """Raise NotEnoughLabelsError if `samples` (from `load_samples`) have too few labels for `task` in any split.

    This is a fast check to run before embeddings or weights are loaded.
    """
    labelled_samples = attach_target_classes(snapshot, samples, task, label_set)
    _require_classes(snapshot, labelled_samples, task, label_set, background=True)


def load_training_data(
    snapshot: Snapshot,
    task: str,
    label_set: str,
    where: str | None,
    background: bool,
    fills: bool = True,
    encoder: str | None = None,
    samples: pl.DataFrame | None = None,
    allows_unembedded: bool = False,
) -> TrainingData:
    """Load the samples that match `where`, with the active encoder's embeddings.

    `fills` includes the generated images. `encoder` is the one that the model is built on, if not the active one.
    `samples` is the result of `load_samples`, if the caller has it. With `allows_unembedded`, the data set needs no
    encoder. Raises NotEnoughLabelsError for too few labels.
    """
    from siftlake.pipelines.datasets.duplicate_graph import flag_trainable_samples

    if samples is None:
        samples = load_samples(snapshot, label_set)
    is_selected = build_selection_filter(snapshot, where)
    flagged_samples = flag_trainable_samples(snapshot, samples, allows_unembedded)[0]
    generator_images = merge_images([])
    dropped_fill_count = 0
    if fills and len(fill_samples := load_samples(snapshot, label_set, fills=True)):
        fill_samples = attach_target_classes(snapshot, fill_samples, task, label_set)
        fill_samples = fill_samples.filter(split="train").drop("classes")
        fill_samples = drop_unusable(snapshot, fill_samples, label_set, requires_class_label=False)[0]
        source_images = load_generator_images(snapshot, list_images(snapshot.dataset, fill_samples))
        training_images = list_images(snapshot.dataset, flagged_samples.filter("trainable"))
        if len(find_exposed_held_out(snapshot, source_images.join(training_images, on="short_hash", how="anti"))):
            dropped_fill_count = len(fill_samples)
        else:
            samples = pl.concat([samples, fill_samples])
            flagged_samples = pl.concat([flagged_samples, fill_samples.with_columns(trainable=True)])
            generator_images = source_images
    usable_samples = flagged_samples.filter(is_selected)
    pool = require_pool(snapshot, usable_samples) if get_active_encoder(snapshot) else None
    if pool:
        usable_samples, encoder = pool.samples, encoder or pool.encoder
    inherited_images = merge_images([generator_images, load_encoder_images(snapshot, encoder or defaults.ENCODER)])
    data = build_training_data(snapshot, usable_samples, pool, task, label_set, background, inherited_images)
    selected_samples = samples.filter(is_selected)
    unembedded = selected_samples.join(usable_samples, on="id", how="anti")
    unembedded_count = len(attach_target_classes(snapshot, unembedded, task, label_set)) if len(unembedded) else 0
    return replace(
        data,
        selected_samples=selected_samples,
        unembedded_count=unembedded_count,
        dropped_fill_count=dropped_fill_count,
    )


def build_training_data(
    snapshot: Snapshot,
    samples: pl.DataFrame,
    pool: EmbeddingPool | None,
    task: str,
    label_set: str,
    background: bool,
    inherited_images: pl.DataFrame,
) -> TrainingData:
    """Divide the labelled `samples`, which have the column `trainable`, into training and held-out ones.

    `pool` has their embeddings. `inherited_images` are those that the encoder and the image generator were fitted on.
    """
    labelled = attach_target_classes(snapshot, samples, task, label_set)
    if len(labelled) and labelled["split"].is_in(HOLDOUT_SPLITS).all():
        raise NotEnoughLabelsError(
            f"All {len(labelled):,} labelled samples are in val or test, which no model is fitted on. "
            "Label a batch from `siftlake select`, or reassign the splits with `siftlake split --redraw`."
        )
    is_withheld = pl.col("withheld") & TASK_SPECS[task].has_class_label
    has_suspect_tags = pl.lit(False)  # such a sample is still trained on, for its other tags
    if TASK_SPECS[task].has_tags:
        has_suspect_tags = pl.col("id").is_in(load_withheld_ids(snapshot, label_set, task).implode())
    train_samples = labelled.filter("trainable", ~is_withheld)
    withheld_objects = load_object_verdicts(snapshot, label_set).filter(
        action="withhold", task=TASK_SPECS[task].annotation_task
    )
    withheld_objects = withheld_objects.join(train_samples, left_on="sample_id", right_on="id", how="semi")
    data = TrainingData(
        task=task,
        label_set=label_set,
        background=background,
        selected_samples=samples,
        embedded_pool=pool,
        train_samples=train_samples,
        holdout_samples=labelled.filter(pl.col("split").is_in(HOLDOUT_SPLITS), ~pl.col("synthetic")),
        classes=_require_classes(snapshot, train_samples, task, label_set, background),
        majority_class=list_class_occurrences(train_samples, task, background).mode().sort()[0],
        leak_count=len(labelled.filter(split="train", trainable=False)),
        withheld_count=len(labelled.filter("trainable", is_withheld | has_suspect_tags)) + len(withheld_objects),
    )
    fitted_images = merge_images([list_images(snapshot.dataset, train_samples), inherited_images])
    return data.exclude_exposed(snapshot, fitted_images)


def _require_classes(
    snapshot: Snapshot, samples: pl.DataFrame, task: str, label_set: str, background: bool
) -> list[str]:
    """Return the classes in `samples`, in the model's order. Raise NotEnoughLabelsError if they do not suffice."""
    task_spec = TASK_SPECS[task]
    if task_spec.has_class_label:
        return require_two_classes(samples).to_list()
    present_classes = set(list_class_occurrences(samples, task, background))
    annotated_count = len(samples) if present_classes else 0
    if annotated_count < MIN_ANNOTATED_IMAGES:
        raise NotEnoughLabelsError(
            f"--task {task} needs {task_spec.description} on at least {MIN_ANNOTATED_IMAGES} training images, "
            f"and {annotated_count} have any. Queue some with `siftlake select`, and use a labelling tool: "
            f"`siftlake export batch --queue --format label-studio --task {task}`."
        )
    if task_spec.has_outlines:
        require_outlines(snapshot, samples, label_set, MIN_ANNOTATED_IMAGES)
    if task_spec.has_mask and len(present_classes) < 2:
        raise NotEnoughLabelsError(
            f"The masks show only {format_names(present_classes)}. "
            "Pass --background to make their unlabelled pixels a second class."
        )
    declared_classes = [
        entry.label for entry in load_classes(snapshot, label_set) if entry.task == task_spec.annotation_task
    ]
    ordered_classes = dict.fromkeys([*declared_classes, *sorted(present_classes)])
    return [label for label in ordered_classes if label in present_classes]
