"""Loads what a lake holds for the label check besides the active embeddings: other encoders' and a network's output."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from siftlake.arrays import Floats, Ints
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.curation.compared_models import find_compared_models
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool, load_pool
from siftlake.pipelines.models.base import Model
from siftlake.tasks import CLASSIFY

MAX_OTHER_ENCODERS = 2  # the latest
MAX_MULTI_ENCODER_LABELS = 200_000  # above it, their vectors would take too much memory


@dataclass(frozen=True)
class LabelSources:
    snapshot: Snapshot
    samples: pl.DataFrame  # the rows that the methods index
    other_encoders: list[str]  # the keys of earlier encoders that have embedded every labelled sample
    network: Model | None

    @classmethod
    def find(cls, snapshot: Snapshot, pool: EmbeddingPool, label_set: str, model_id: str | None) -> "LabelSources":
        """Return the sources for `pool`. `model_id` takes the place of the current network."""
        network = find_compared_models(snapshot, label_set, model_id).sample_models.get(CLASSIFY)
        return cls(snapshot, pool.samples, _find_other_encoders(snapshot, pool), network)

    def load_other_vectors(self, rows: Ints) -> list[Floats]:
        """Return the vectors of `rows` by each of `other_encoders`."""
        pools = (load_pool(self.snapshot, self.samples[rows], encoder) for encoder in self.other_encoders)
        return [pool.vectors for pool in pools if pool and len(pool.samples) == len(rows)]

    def load_predictions(self, rows: Ints, classes: list[str]) -> Floats | None:
        """Return the network's stored probabilities, (rows, classes), or None if no network knows all `classes`.

        A row is zero if it has no prediction, or if the network was trained on its group.
        """
        if self.network is None or not set(classes) <= set(self.network.config.classes):
            return None
        from siftlake.pipelines.models.exposure import is_exposed
        from siftlake.pipelines.models.fitted_images import load_model_images
        from siftlake.pipelines.models.stored_predictions import load_stored_predictions

        training_images = load_model_images(self.snapshot, self.network.id)
        samples = self.samples[rows].select("id").with_row_index().remove(is_exposed(self.snapshot, training_images))
        network_classes, indices = self.network.config.classes, samples["index"].to_numpy()
        probabilities = np.zeros((len(rows), len(network_classes)), np.float32)
        for row, prediction in load_stored_predictions(self.snapshot, self.network, samples):
            output = probabilities[indices[row]]
            if prediction.probabilities is None:  # only the most probable class is stored
                output[:] = (1 - prediction.confidences[0]) / max(1, len(network_classes) - 1)
                output[prediction.labels[0]] = prediction.confidences[0]
            else:
                output[:] = prediction.probabilities
        return probabilities[:, [network_classes.index(name) for name in classes]]

    def build_notes(self, uses_predictions: bool) -> list[str]:
        """Return a note that names the sources in use, if there are any."""
        names = [f"the embeddings of {encoder}" for encoder in self.other_encoders]
        if self.network and uses_predictions:
            names.append(f"the predictions of {self.network.id}")
        return [f"The label check also used {' and '.join(names)}."] if names else []


def _find_other_encoders(snapshot: Snapshot, pool: EmbeddingPool) -> list[str]:
    query = """
        SELECT encoder FROM _encoders WHERE dataset = ? AND encoder <> ?
        GROUP BY encoder ORDER BY max(written_at) DESC"""
    encoders = snapshot.query_frame(query, snapshot.dataset, pool.encoder)["encoder"].to_list()
    if not encoders or pool.samples["label"].count() > MAX_MULTI_ENCODER_LABELS:
        return []
    images = pool.samples.drop_nulls("label").select("content_hash").unique()
    query = """
        SELECT encoder FROM _vectors SEMI JOIN images USING (content_hash)
        GROUP BY encoder HAVING count(DISTINCT content_hash) = ?"""
    complete_encoders = set(snapshot.query_frame(query, len(images), images=images)["encoder"])
    return [encoder for encoder in encoders if encoder in complete_encoders][:MAX_OTHER_ENCODERS]
