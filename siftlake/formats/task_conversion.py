"""Restricts an export to the tasks that its format supports, converting between masks and outlines where possible."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from siftlake.errors import SiftlakeError, format_names
from siftlake.formats.annotations.mask_conversion import (
    extract_mask_shapes,
    is_background,
    plan_rasterisation,
    rasterise_shapes,
)
from siftlake.formats.annotations.schema import VOID_NAMES, ClassInfo, ExportSelection, ImageAnnotation
from siftlake.formats.export_formats import FORMATS
from siftlake.parallel import map_in_threads
from siftlake.tasks import ANNOTATION_TASK_SPECS, CLASSIFY, DETECT, SEGMENT, TAG, TASK_SPECS, get_task_spec


def has_task_annotation(item: ImageAnnotation, task: str) -> bool:
    return getattr(item, TASK_SPECS[task].annotation_field) is not None


def select_export_tasks(format_name: str, requested_task: str | None, classes: Sequence[ClassInfo]) -> list[str]:
    """Return `requested_task`, or by default those of the format's tasks that have any of `classes`.

    A labelling tool has one layer of regions, so boxes take precedence over masks. CVAT stores class labels and tags
    alike, so there class labels take precedence.
    """
    supported_tasks = FORMATS[format_name].tasks
    if requested_task is not None:
        spec = get_task_spec(requested_task)
        if spec.annotation_task not in supported_tasks:
            alternatives = _format_alternatives(spec.annotation_task)
            raise SiftlakeError(f"{format_name} cannot store {spec.description}. Use one of {alternatives}.")
        return [spec.annotation_task]
    tasks = [task for task in supported_tasks if any(class_info.task == task for class_info in classes)]
    if DETECT in tasks and SEGMENT in tasks:
        tasks.remove(SEGMENT)
    if format_name == "cvat" and CLASSIFY in tasks and TAG in tasks:
        tasks.remove(TAG)
    return tasks or [supported_tasks[0]]


def restrict_to_tasks(selection: ExportSelection, format_name: str, label_set: str) -> None:
    """Convert or remove the annotations and classes that are not of `selection.tasks`, and count them in `lost`."""
    export_format = FORMATS[format_name]
    tasks = selection.tasks
    annotated_tasks = [
        task for task in ANNOTATION_TASK_SPECS if any(has_task_annotation(item, task) for item in selection.items)
    ]
    lacks_requested_boxes = tasks == [DETECT] and DETECT not in annotated_tasks
    converts_masks = "rle" in export_format.preserved_features and (SEGMENT in tasks or lacks_requested_boxes)
    converts_shapes = format_name == "masks" and SEGMENT not in annotated_tasks
    for task in annotated_tasks:
        is_converted = (task == SEGMENT and converts_masks) or (task == DETECT and converts_shapes)
        if task not in tasks and not is_converted:
            _remove_task_annotations(selection, task)
    if converts_masks and (SEGMENT in tasks or SEGMENT in annotated_tasks):
        _convert_masks_to_shapes(selection, keeps_void=export_format.is_labelling_tool)
    if converts_shapes:
        _convert_shapes_to_masks(selection)
    has_region_tool = export_format.is_labelling_tool and any(TASK_SPECS[task].is_spatial for task in tasks)
    class_tasks = {*tasks, DETECT} if has_region_tool else set(tasks)
    selection.classes = [class_info for class_info in selection.classes if class_info.task in class_tasks]
    if has_region_tool and not selection.get_class_names(DETECT):
        selection.classes.append(ClassInfo(DETECT, "object"))  # a tool needs at least one class to draw with
    has_only_tags = TAG in annotated_tasks and not set(annotated_tasks) & set(export_format.tasks)
    if has_only_tags or not export_format.supports_unlabelled:
        _drop_unlabelled_items(selection, format_name, label_set, annotated_tasks)


def _format_alternatives(task: str) -> str:
    """Return the names of the formats that support `task`, for an error message."""
    return format_names([name for name, export_format in FORMATS.items() if task in export_format.tasks])


def _remove_task_annotations(selection: ExportSelection, task: str) -> None:
    spec = TASK_SPECS[task]
    for item in selection.items:
        selection.lost[f"samples lost their {spec.description}"] += has_task_annotation(item, task)
        setattr(item, spec.annotation_field, None)


def _drop_unlabelled_items(
    selection: ExportSelection, format_name: str, label_set: str, annotated_tasks: list[str]
) -> None:
    """In these formats, an image without annotations would be read as an image without objects."""
    (task,) = selection.tasks
    labelled_items = [item for item in selection.items if has_task_annotation(item, task)]
    if not labelled_items:
        alternatives = _format_alternatives(annotated_tasks[0] if annotated_tasks else CLASSIFY)
        raise SiftlakeError(
            f"{format_name!r} stores {TASK_SPECS[task].description}, and no selected sample has any in the label set "
            f"{label_set!r}. Use one of {alternatives}, or another --label-set."
        )
    dropped_count = len(selection.items) - len(labelled_items)
    selection.lost["unlabelled samples were left out, since they would pass for background"] += dropped_count
    selection.items = labelled_items


def _convert_masks_to_shapes(selection: ExportSelection, *, keeps_void: bool) -> None:
    """Background and void are not objects. With `keeps_void`, void is a region if it differs from the background."""
    mask_classes, config = plan_rasterisation(selection.get_classes(SEGMENT))
    omitted_classes = [
        info.label
        for info in mask_classes
        if is_background(info)
        or info.label == config.background_class
        or (info.label.lower() in VOID_NAMES and not keeps_void)
    ]
    object_classes = [replace(info, task=DETECT) for info in mask_classes if info.label not in omitted_classes]
    selection.classes = selection.get_classes(CLASSIFY) + selection.get_classes(TAG) + object_classes
    masked_items = [item for item in selection.items if item.mask]
    masks = [item.mask for item in masked_items if item.mask]
    shape_lists = map_in_threads(partial(extract_mask_shapes, omitted_classes=omitted_classes), masks)
    for item, shapes in zip(masked_items, shape_lists, strict=True):
        item.shapes = shapes
        item.mask = None
    selection.lost[f"masks were written as one region for each class but {format_names(omitted_classes)}"] += len(masks)


def _convert_shapes_to_masks(selection: ExportSelection) -> None:
    if not any(shape.outline for item in selection.items for shape in item.shapes or ()):
        return
    selection.classes, config = plan_rasterisation(selection.get_classes(DETECT))
    for item in selection.items:
        if item.shapes is not None and all(shape.outline for shape in item.shapes):
            item.mask = rasterise_shapes(item.shapes, (item.width, item.height), config)
            selection.lost["objects were rasterised into masks, which do not separate instances"] += len(item.shapes)
        else:
            selection.lost["samples lost their boxes, as not all have an outline"] += item.shapes is not None
        item.shapes = None
