"""`propose --from boxes`: an outline from SAM 2 for every box that has none."""

from typing import TYPE_CHECKING

import msgspec
import numpy as np
import polars as pl

from siftlake.arrays import Pixels
from siftlake.commands.active import ProposeOptions
from siftlake.errors import SiftlakeError
from siftlake.formats.annotations.schema import Shape
from siftlake.lake.writing import Run
from siftlake.media.image import decode_image
from siftlake.pipelines.datasets.dataset_scope import build_selection_filter
from siftlake.pipelines.datasets.image_loading import attach_uris, decode_samples
from siftlake.pipelines.proposals.outline_tracing import crop_patch, get_box, trace_outline
from siftlake.pipelines.proposals.store import Proposal, ProposalWriter, compute_inputs_digest, load_objects
from siftlake.progress import track_progress
from siftlake.tasks import DETECT

if TYPE_CHECKING:
    from siftlake.pipelines.datasets.image_encodings import EncodingSource

BOXED_SAMPLES_QUERY = """
    SELECT id, content_hash, annotation_run, needs_outline FROM samples JOIN (
        SELECT sample_id AS id, run AS annotation_run, bool_or(outline IS NULL AND NOT iscrowd) AS needs_outline
        FROM _objects WHERE fault IS NULL AND label_set = ? GROUP BY ALL
    ) USING (id) WHERE split IS DISTINCT FROM 'excluded' ORDER BY path, id"""


def propose_outlines(run: Run, options: ProposeOptions, unreadable: dict[str, str]) -> None:
    """Propose each selected image's objects with outlines. Images that cannot be read are added to `unreadable`."""
    snapshot, checkpoint = run.get_snapshot(), str(options.checkpoint)
    samples = snapshot.query_frame(BOXED_SAMPLES_QUERY, options.label_set)
    samples = samples.filter(build_selection_filter(snapshot, options.where))
    if samples.is_empty():
        raise SiftlakeError("No selected sample has a box. Draw some in `siftlake ui`, or import them with `label`.")
    writer = ProposalWriter(run, options.label_set, DETECT, options.source, checkpoint)
    digests = [
        compute_inputs_digest(*row, checkpoint) for row in samples.select("content_hash", "annotation_run").rows()
    ]
    is_new = pl.Series([writer.get_stored_status(*key) is None for key in zip(samples["id"], digests, strict=True)])
    samples = attach_uris(snapshot, samples.with_columns(inputs=pl.Series(digests)).filter(is_new, "needs_outline"))
    if samples.is_empty():
        return
    options.progress("Loading SAM 2", 0, 0)
    from siftlake.pipelines.datasets.image_encodings import EncodingSource  # defers PyTorch

    encodings = EncodingSource(run.lake, checkpoint, options.device)
    objects = load_objects(snapshot, samples, options.label_set)
    images = decode_samples(samples, decode_image, unreadable)
    for index, image in track_progress(images, "Outlining the boxes", len(samples), options.progress):
        sample = samples.row(index, named=True)
        shapes, confidence = _outline_shapes(
            list(objects[sample["id"]].values()), encodings, sample["content_hash"], image.rgb
        )
        writer.add_proposals([Proposal(sample["id"], confidence, shapes)], sample["inputs"])
    writer.commit()


def _outline_shapes(
    shapes: list[Shape], encodings: "EncodingSource", content_hash: str, pixels: Pixels
) -> tuple[list[Shape], float]:
    """Return `shapes` with outlines, and the lowest score. No box changes, so every object keeps its id."""
    indices = [index for index, shape in enumerate(shapes) if not (shape.outline or shape.iscrowd or shape.fault)]
    boxes = [get_box(shapes[index]) for index in indices]
    candidates = encodings.outline_boxes(content_hash, lambda: pixels, (pixels.shape[1], pixels.shape[0]), boxes)
    outlined_shapes, scores = shapes.copy(), []
    for index, box, candidate in zip(indices, np.array(boxes), candidates, strict=True):
        patch = crop_patch(candidate.to_mask(), shapes[index])
        outlined_shapes[index] = msgspec.structs.replace(shapes[index], outline=trace_outline(patch, box, box))
        scores.append(candidate.score if patch.any() else 0.0)
    return outlined_shapes, min(scores)
