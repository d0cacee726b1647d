"""The requests of the editor's SAM 2 tools, and the shapes that answer them."""

from typing import Annotated, Any

import msgspec

from siftlake.dashboards.services.assistance import Assistant, select_examples
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.geometry import compute_bounds
from siftlake.formats.annotations.schema import ImageAnnotation, MaskAnnotation, Shape, encode_json
from siftlake.media.mask import RunLengthMask
from siftlake.pipelines.datasets.image_prompting import list_objects
from siftlake.prompting.examples import LabelledObject, suggest_label
from siftlake.prompting.outlines import MAX_TOLERANCE, MIN_TOLERANCE
from siftlake.prompting.schema import Candidate, Click, Prompt

MAX_CLICK_COUNT = 100
MAX_PREPARED_IMAGES = 200
MIN_EXAMPLE_COUNT = 3  # for which a search waits, if the image has none

type ContentHash = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]+\Z")]
type Corners = tuple[float, float, float, float]


class ImageRequest(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """An image with its unsaved annotation."""

    content_hash: ContentHash
    boxes: list[Shape] | None = None
    mask: RunLengthMask | None = None
    label: str | None = None  # the editor's active class, or the class to search for

    def list_objects(self) -> list[LabelledObject]:
        if self.mask is None:
            return list_objects(ImageAnnotation("", shapes=self.boxes))
        mask = MaskAnnotation(self.mask.decode, dict(enumerate(self.mask.classes)))
        return list_objects(ImageAnnotation("", mask=mask), self.mask.classes[0])


class OutlineRequest(ImageRequest, kw_only=True):
    points: Annotated[tuple[Click, ...], msgspec.Meta(max_length=MAX_CLICK_COUNT)] = ()
    box: Corners | None = None
    previous: str | None = None  # the outline that the last of `points` corrects
    view: Corners | None = None  # the visible part of the image

    def __post_init__(self) -> None:
        if not (self.points or self.box):
            raise ValueError("A prompt needs points or a box")


def prepare_queue(assistant: Assistant, view: DatasetView, task: str, annotator: str, body: bytes) -> None:
    content_hashes = msgspec.json.decode(body, type=list[ContentHash])
    assistant.prepare_queue(view, task, annotator, content_hashes[:MAX_PREPARED_IMAGES])


def outline_object(assistant: Assistant, view: DatasetView, task: str, body: bytes) -> dict[str, Any]:
    """Return the `candidates` of an OutlineRequest, best first, and the suggested `label`.

    No class is suggested in place of an active class that has no example, since it could never be the answer.
    """
    request = msgspec.json.decode(body, type=OutlineRequest)
    image, masks = assistant.open_image(request.content_hash), view.reader.lake.cache.prompting
    examples = image.describe_examples(select_examples(request.list_objects()), outlines_boxes=False)
    examples += assistant.get_examples(view, task)
    previous = masks.get((request.content_hash, request.previous))
    candidates = image.outline_object(Prompt(request.points, request.box), examples, previous, request.view)
    shapes = [(candidate, shape) for candidate in candidates if (shape := _create_shape(candidate, request))]
    for candidate, shape in shapes:
        masks.put((request.content_hash, shape["outline"]), candidate)
    can_suggest = shapes and any(example.label == request.label for example in examples)
    label = suggest_label(shapes[0][0], image.encoding, examples) if can_suggest else None
    return {"candidates": [shape for _, shape in shapes], "label": label}


def find_similar(assistant: Assistant, view: DatasetView, task: str, body: bytes) -> list[dict[str, Any]]:
    """Return the objects of an ImageRequest that its annotation lacks, each with a `label` and a `confidence`."""
    request = msgspec.json.decode(body, type=ImageRequest)
    objects = request.list_objects()
    own_objects = select_examples([item for item in objects if request.label in (None, item.label)])
    examples = assistant.load_examples(view, task, request.label, 0 if own_objects else MIN_EXAMPLE_COUNT)
    if not (examples or own_objects):
        raise SiftlakeError("There is no example to search for. Finish an object first.")
    image = assistant.open_image(request.content_hash)
    proposals = []
    for match in image.find_similar([*image.describe_examples(own_objects), *examples], objects):
        if shape := _create_shape(match.candidate, request):
            if match.example.box_scale > 1:
                shape |= _name_corners(match.box)
            proposals.append(shape | {"label": match.example.label, "confidence": match.confidence})
    return proposals


def _create_shape(candidate: Candidate, request: ImageRequest) -> dict[str, Any] | None:
    """An outline that is painted into a mask is never edited by its vertices, so it keeps its detail."""
    polygons = candidate.to_polygons(MIN_TOLERANCE if request.mask else MAX_TOLERANCE)
    return _name_corners(compute_bounds(polygons)) | {"outline": encode_json(polygons)} if polygons else None


def _name_corners(box: Corners) -> dict[str, Any]:
    return {name: round(value, 1) for name, value in zip(("x1", "y1", "x2", "y2"), box, strict=True)}
