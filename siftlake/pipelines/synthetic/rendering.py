"""Rendering of generation requests as images with their annotations, by each kind of method."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from siftlake.arrays import Mask, Pixels
from siftlake.formats.annotations.schema import ImageAnnotation
from siftlake.media.image import decode_image, read_format_and_orientation
from siftlake.media.portable import encode_image
from siftlake.pipelines.datasets.image_loading import decode_samples
from siftlake.pipelines.synthetic.annotation_editing import AnnotationEditor, create_editor
from siftlake.pipelines.synthetic.diffusion import Diffuser
from siftlake.pipelines.synthetic.plan import GenerationPlan
from siftlake.synthetic.augmentation import augment_image
from siftlake.synthetic.inpainting_masks import MASK_BUILDERS
from siftlake.synthetic.pasting import Window, blend_cutout, cut_out_object, find_paste_window
from siftlake.synthetic.requests import GenerationRequest
from siftlake.tasks import TASK_SPECS

MAX_LOG_SCALE = 0.15  # of the random resizing of a pasted object


class SourceImage(NamedTuple):
    pixels: Pixels
    file_format: str


class RenderedImage(NamedTuple):
    request: GenerationRequest
    source_rows: list[int]  # every row of the plan's `sources` that it shows; it has the file format of the first
    data: bytes  # the encoded file
    annotation: ImageAnnotation  # its boxes or mask, if the task has those


def render_batch(plan: GenerationPlan, batch: list[GenerationRequest], diffuser: Diffuser) -> Iterator[RenderedImage]:
    """Yield an image for each request of one class, except those with an unreadable source or no space to paste in."""
    if plan.pastes_objects:
        return filter(None, (_paste_objects(plan, request, diffuser) for request in batch))
    rows = {row for request in batch for row in plan.get_source_rows(request)}
    sources = _load_sources(plan, rows, diffuser.skipped)
    batch = [request for request in batch if sources.keys() >= set(plan.get_source_rows(request))]
    if plan.method.uses_diffusion and batch:
        images = _regenerate_sources(plan, batch, sources, diffuser)
    else:
        images = [augment_image(sources[request.source_row].pixels, request) for request in batch]
    return (
        RenderedImage(
            request,
            plan.get_source_rows(request),
            encode_image(pixels, sources[request.source_row].file_format),
            plan.targets.annotations[request.source_row],
        )
        for request, pixels in zip(batch, images, strict=True)
    )


def _load_sources(plan: GenerationPlan, rows: Iterable[int], skipped: dict[str, str]) -> dict[int, SourceImage]:
    """Return the readable images among `rows` of the plan's `sources`, by row."""

    def decode_source(data: bytes) -> SourceImage:
        return SourceImage(decode_image(data).rgb, read_format_and_orientation(data)[0])

    rows = sorted(rows)
    return {rows[index]: image for index, image in decode_samples(plan.sources.samples[rows], decode_source, skipped)}


def _regenerate_sources(
    plan: GenerationPlan, batch: list[GenerationRequest], sources: dict[int, SourceImage], diffuser: Diffuser
) -> list[Pixels]:
    def build_preserve_mask(request: GenerationRequest) -> Mask:
        shape = sources[request.source_row].pixels.shape
        if not plan.method.inpaints:
            return np.zeros(shape[:2], bool)
        target = plan.targets.get_target(request.source_row)
        return MASK_BUILDERS[plan.task](target, shape, plan.get_class_index(request.label), request.seed)

    source_sets = [[sources[row].pixels for row in plan.get_source_rows(request)] for request in batch]
    masks, seeds = list(map(build_preserve_mask, batch)), [request.seed for request in batch]
    return diffuser.regenerate_images(plan, batch[0].label, source_sets, masks, seeds)


def _paste_objects(plan: GenerationPlan, request: GenerationRequest, diffuser: Diffuser) -> RenderedImage | None:
    """Paste up to three objects of the requested class, from the request's two sources, into a random image."""
    rng = np.random.default_rng(request.seed)
    background_row = int(rng.integers(len(plan.sources.samples)))
    object_rows = [request.source_row, request.blend_row, request.source_row]
    sources = _load_sources(plan, {background_row, *object_rows}, diffuser.skipped)
    if background_row not in sources:
        return None
    image, editor = sources[background_row].pixels.copy(), _create_editor(plan, background_row)
    source_rows = [background_row]
    for row in filter(sources.__contains__, object_rows):
        pasted = _paste_object(image, editor, sources[row].pixels, _create_editor(plan, row), request.label, rng)
        if not pasted:
            continue
        source_rows.append(row)
        window, is_seam = pasted
        if plan.method.uses_diffusion:
            seed = int(rng.integers(2**62))
            image[window] = diffuser.regenerate_images(plan, request.label, [[image[window]]], [~is_seam], [seed])[0]
    if len(source_rows) == 1:
        return None
    data = encode_image(image, sources[background_row].file_format)
    return RenderedImage(request, list(dict.fromkeys(source_rows)), data, editor.get_annotation())


def _paste_object(
    image: Pixels,
    editor: AnnotationEditor,
    source_image: Pixels,
    source_editor: AnnotationEditor,
    label: str,
    rng: np.random.Generator,
) -> tuple[Window, Mask] | None:
    """Add a random `label` object of the source to `image` and `editor`, in place. Return its window and its seam."""
    object_mask = source_editor.sample_object_mask(label, rng)
    if object_mask is None:
        return None
    scale = math.sqrt(image.size / source_image.size) * math.exp(rng.uniform(-MAX_LOG_SCALE, MAX_LOG_SCALE))
    cutout = cut_out_object(source_image, object_mask, scale)
    occlusion_costs = editor.compute_occlusion_costs(label)
    window = find_paste_window(image, cutout, occlusion_costs)
    if window is None:
        return None
    image[window], is_seam = blend_cutout(image[window], cutout, is_protected=occlusion_costs[window] > 0)
    pasted_mask = np.zeros(image.shape[:2], bool)
    pasted_mask[window] = cutout.mask
    editor.add_object(label, pasted_mask, source_editor.has_outlines)
    return window, is_seam


def _create_editor(plan: GenerationPlan, row: int) -> AnnotationEditor:
    return create_editor(plan.targets.annotations[row], prefers_mask=TASK_SPECS[plan.task].has_mask)
