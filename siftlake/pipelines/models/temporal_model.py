"""Video classifiers, which predict a frame from a clip of the frames that lead up to it."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from siftlake.arrays import Floats, Pixels
from siftlake.cluster import Cluster
from siftlake.errors import SiftlakeError
from siftlake.lake.snapshot import Snapshot
from siftlake.parallel import map_in_threads
from siftlake.pipelines.datasets.embedding_pool import load_pool
from siftlake.pipelines.datasets.image_loading import attach_uris, create_unreadable_error, decode_samples
from siftlake.pipelines.models.network_model import NetworkModel
from siftlake.pipelines.models.probe_model import EmbeddingModel
from siftlake.training.runtime import Prediction, Size, create_class_prediction

if TYPE_CHECKING:
    from siftlake.training.networks.temporal_heads import ClipDataset, TemporalHead

CLIPS_PER_BATCH = 4096
# The clip of each requested sample, earliest frame first: the frames that are displayed 0 to $2 - 1 steps of 1 / $1
# seconds before it. The clip of a still image repeats that image.
_CLIP_FRAMES = """
    WITH steps AS (
        SELECT sample_row, id, content_hash, video, time_s, fps < 0.99 * $1 AS is_undersampled,
               unnest(range($2)) AS steps_back
        FROM requested JOIN _present USING (id) LEFT JOIN (SELECT id AS video, fps FROM _video_files) USING (video)
    ), frames AS (
        SELECT id, content_hash, video,
               coalesce((time_s + lag(time_s) OVER (PARTITION BY video ORDER BY time_s)) / 2, '-inf'::DOUBLE)
                   AS midpoint_s,
               greatest(midpoint_s, if(isinf(midpoint_s), midpoint_s, time_s - 0.5 / $1)) AS start_s
        FROM _present SEMI JOIN steps USING (video)
    )
    SELECT sample_row, coalesce(f.id, s.id) AS id, coalesce(f.content_hash, s.content_hash) AS content_hash,
           is_undersampled
    FROM steps s ASOF LEFT JOIN frames f ON f.video = s.video AND s.time_s - steps_back / $1 >= start_s
    ORDER BY sample_row, steps_back DESC"""


@dataclass(frozen=True, kw_only=True)
class TemporalModel(EmbeddingModel, NetworkModel):
    """A temporal head on the embeddings of frames that are 1 / `config.fps` seconds apart."""

    @property
    def head(self) -> "TemporalHead":
        """The `network`, with its specific type."""
        head: TemporalHead = self.network
        return head

    def _load_network(self, directory: Path) -> Any:
        from siftlake.training.networks.temporal_heads import load_temporal_head

        return load_temporal_head(directory, self.architecture, len(self.config.classes))

    def predict_samples(
        self, snapshot: Snapshot, samples: pl.DataFrame, skipped: dict[str, str], cluster: Cluster | None = None
    ) -> Iterator[tuple[int, Prediction]]:
        """Predict from the stored embeddings of each sample's clip. `cluster` is not used."""
        for batch in samples.select("id").with_row_index("sample_row").iter_slices(CLIPS_PER_BATCH):
            sample_rows, clips, flows = self.load_clips(snapshot, batch, skipped)
            clips.flows = np.array([flow for _, flow in flows]) if self.head.uses_optical_flow else None
            probabilities = clips.predict_probabilities(self.head, np.arange(len(sample_rows)))
            yield from zip(sample_rows, map(create_class_prediction, probabilities), strict=True)

    def load_clips(
        self, snapshot: Snapshot, samples: pl.DataFrame, skipped: dict[str, str]
    ) -> "tuple[list[int], ClipDataset, Iterator[tuple[int, Floats]]]":
        """Load the clips of `samples`, which have `id` and `sample_row`. Frames without an embedding go to `skipped`.

        Return the `sample_row` of each sample whose clip is complete, those clips, and a lazy iterator of
        `(clip index, optical flow)`.
        """
        from siftlake.training.networks.temporal_heads import TEMPORAL_HEADS, ClipDataset

        clip_length = TEMPORAL_HEADS[self.architecture].frame_count
        fps = self.config.fps
        frames = snapshot.query_frame(_CLIP_FRAMES, fps, clip_length, requested=samples.select("sample_row", "id"))
        if frames["is_undersampled"].any():
            raise SiftlakeError(
                f"This model takes {fps:g} frames a second, and some videos have fewer in the lake. "
                f"Ingest them with --fps {fps:g}."
            )
        pool = load_pool(snapshot, frames.select("content_hash").unique(maintain_order=True), self.encoder)
        if not pool:
            raise SiftlakeError(f"These frames have no vectors from {self.encoder_name}. Run `siftlake embed` with it.")
        pool_rows = pool.samples.with_row_index("pool_row")
        frames = frames.join(pool_rows, on="content_hash", how="left", maintain_order="left")
        skipped |= dict.fromkeys(frames.filter(pl.col("pool_row").is_null())["id"], f"no vector from {self.encoder}")
        frames = frames.filter(pl.col("pool_row").is_not_null().all().over("sample_row"))
        clips = ClipDataset(pool.vectors, frames["pool_row"].cast(pl.Int64).to_numpy().reshape(-1, clip_length))
        return frames["sample_row"].gather_every(clip_length).to_list(), clips, self._compute_flows(snapshot, frames)

    def _compute_flows(self, snapshot: Snapshot, frames: pl.DataFrame) -> Iterator[tuple[int, Floats]]:
        """Yield the optical flow of each consecutive pair of `frames`: a flow head's clips have two frames."""
        from siftlake.training.networks.temporal_heads import compute_optical_flow

        unreadable: dict[str, str] = {}
        images = decode_samples(attach_uris(snapshot, frames), self.get_image_reader(), unreadable)
        pairs = batched((canvas for _, (canvas, _) in images), 2)
        flows = map_in_threads(lambda pair: compute_optical_flow(pair[0], pair[-1]), pairs, chunk_size=8)
        for index, flow in enumerate(flows):
            if not unreadable:
                yield index, flow
        if unreadable:
            raise create_unreadable_error("Optical flow needs every frame", unreadable)

    def predict_canvases[K](self, images: Iterable[tuple[K, Pixels, Size]]) -> Iterator[tuple[K, Prediction]]:
        """Consecutive images whose keys have the same `path` are the frames of one video, at `config.fps`."""
        from siftlake.training.networks.temporal_heads import compute_optical_flow

        head = self.head
        images_to_embed, images_to_predict = tee(images)
        embeddings = self.engine.embed((canvas for _, canvas, _ in images_to_embed), "fp32")
        clip: deque[tuple[Any, Pixels, Floats]] = deque(maxlen=head.frame_count)
        for embedding, (key, canvas, _) in zip(embeddings, images_to_predict, strict=True):
            is_same_video = clip and clip[-1][0].path == getattr(key, "path", None)
            clip.extend([(key, canvas, embedding)] * (1 if is_same_video else head.frame_count))
            flows = (
                compute_optical_flow(clip[0][1], canvas)[None] if head.uses_optical_flow else np.empty(0, np.float32)
            )
            clip_embeddings = np.array([[frame_embedding for _, _, frame_embedding in clip]])
            yield key, create_class_prediction(head.predict_probabilities(clip_embeddings, flows)[0])
