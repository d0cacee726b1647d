"""The supported tasks, and the facts about each that do not need a numerical library.

Code that differs by task reads a field of `TASK_SPECS` instead of comparing task names. The numerical behaviour of a
task (metrics, cropping, uncertainty) is in `siftlake.training.tasks`.
"""

from dataclasses import dataclass

from siftlake.errors import get_choice

CLASSIFY, TAG, DETECT, SEGMENT, INSTANCE = "classify", "tag", "detect", "segment", "instance"


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """One task. Its key in `TASK_SPECS` is the value of `--task` and of the `task` column of its models."""

    title: str  # its heading in the dashboard
    description: str  # its annotations as a plural noun, for messages
    annotation_task: str  # the `task` that they are stored, edited and exported under
    annotation_field: str  # the attribute of `ImageAnnotation` that holds them
    table: str  # the lake table that stores them
    view: str  # the SQL view that shows them
    selection_metric_name: str  # the metric that models are compared by
    headline_metric_name: str  # the metric that is reported first
    output_names: tuple[str, ...]  # of the network, and of its ONNX export
    predictions_per_commit: int  # bounds the memory of a prediction run, and the work that an interruption loses
    has_class_label: bool = False  # an annotation is one class per image: the `label` column of `samples`
    has_tags: bool = False  # an annotation is a set of classes, which may be empty
    has_boxes: bool = False  # an annotation is a list of objects, each with a box
    has_outlines: bool = False  # a model also learns and predicts the outline of each object
    has_mask: bool = False  # an annotation is a class per pixel, where some pixels may be void

    @property
    def is_spatial(self) -> bool:
        """Whether an annotation has a position in the image, and so must be transformed with it."""
        return self.has_boxes or self.has_mask

    @property
    def has_probe(self) -> bool:
        """Whether a linear probe on image embeddings can predict an annotation."""
        return not self.is_spatial


TASK_SPECS = {
    CLASSIFY: TaskSpec(
        title="Classes",
        description="class labels",
        annotation_task=CLASSIFY,
        annotation_field="label",
        table="labels",
        view="labels",
        selection_metric_name="macro F1",
        headline_metric_name="macro F1",
        output_names=("probabilities",),
        predictions_per_commit=100_000,
        has_class_label=True,
    ),
    TAG: TaskSpec(
        title="Tags",
        description="tags",
        annotation_task=TAG,
        annotation_field="tags",
        table="annotations",
        view="labels",
        selection_metric_name="mAP",
        headline_metric_name="macro F1",
        output_names=("probabilities",),
        predictions_per_commit=100_000,
        has_tags=True,
    ),
    DETECT: TaskSpec(
        title="Boxes",
        description="boxes",
        annotation_task=DETECT,
        annotation_field="shapes",
        table="annotations",
        view="boxes",
        selection_metric_name="mean of the two mAPs",
        headline_metric_name="mAP at 0.5",
        output_names=("scores", "boxes"),
        predictions_per_commit=2_000,
        has_boxes=True,
    ),
    SEGMENT: TaskSpec(
        title="Masks",
        description="masks",
        annotation_task=SEGMENT,
        annotation_field="mask",
        table="annotations",
        view="masks",
        selection_metric_name="mIoU",
        headline_metric_name="mIoU",
        output_names=("probabilities",),
        predictions_per_commit=500,
        has_mask=True,
    ),
    INSTANCE: TaskSpec(
        title="Instances",
        description="objects",
        annotation_task=DETECT,
        annotation_field="shapes",
        table="annotations",
        view="boxes",
        selection_metric_name="mean of the two mask mAPs",
        headline_metric_name="mask mAP at 0.5",
        output_names=("scores", "boxes", "coefficients", "prototypes"),
        predictions_per_commit=500,
        has_boxes=True,
        has_outlines=True,
    ),
}
# The tasks that have annotations of their own.
ANNOTATION_TASK_SPECS = {task: spec for task, spec in TASK_SPECS.items() if spec.annotation_task == task}


def get_task_spec(task: str) -> TaskSpec:
    """Return the spec of a `task` that a user named. Raise SiftlakeError, listing the tasks, if it is unknown."""
    return get_choice("task", task, TASK_SPECS)
