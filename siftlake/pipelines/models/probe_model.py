"""Models on the embeddings of a frozen encoder."""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import polars as pl

from siftlake.arrays import Floats, Pixels, predict_binary_probabilities, predict_linear_probabilities
from siftlake.cluster import Cluster
from siftlake.errors import SiftlakeError
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.datasets.vector_index import iterate_vector_batches
from siftlake.pipelines.datasets.weight_store import resolve_encoder_source
from siftlake.pipelines.models.base import Model
from siftlake.ssl.encoders import load_encoder
from siftlake.ssl.precision import Engine
from siftlake.tasks import CLASSIFY, TASK_SPECS
from siftlake.training.runtime import ModelConfig, Prediction, Size

PROBE = "probe"  # the value of the `architecture` column


@dataclass(frozen=True, kw_only=True)
class EmbeddingModel(Model):
    """A model whose input is the embeddings with the key `encoder`."""

    encoder_name: str | None  # the name that the encoder is loaded by; None for embeddings imported from a file

    @classmethod
    def parse_columns(cls, row: Mapping[str, Any]) -> dict[str, Any]:
        return super().parse_columns(row) | {"encoder_name": row["source"]}

    def build_columns(self) -> dict[str, Any]:
        return super().build_columns() | {"source": self.encoder_name}

    def resolve_encoder(self) -> str:
        """Return the name or directory to load the encoder from. Raise SiftlakeError for imported embeddings."""
        if not self.encoder_name:
            raise SiftlakeError(
                f"{self.id} was fitted on vectors from a file, so it cannot predict from an image. "
                "Train with --encoder for a model that can."
            )
        return resolve_encoder_source(self.lake, self.encoder_name)

    @cached_property
    def engine(self) -> Engine:
        """The loaded encoder. Raises SiftlakeError if its weights changed after training."""
        engine = load_encoder(self.resolve_encoder(), self.device)
        if engine.spec.key != self.encoder:
            raise SiftlakeError(
                f"The weights of {self.encoder_name!r} have changed since {self.id} was fitted. Train again."
            )
        return engine


@dataclass(frozen=True, kw_only=True)
class ProbeModel(EmbeddingModel):
    """A linear model on embeddings. The sizes in its `config` are placeholders: see `input_config`."""

    weights: Floats  # (classes, dim + 1), including the bias
    pool: EmbeddingPool | None = None  # embeddings already in memory; used if they have the key `encoder`

    @classmethod
    def parse_columns(cls, row: Mapping[str, Any]) -> dict[str, Any]:
        weights = np.array(row["weights"], np.float32)
        card = row["card"]
        config = msgspec.json.decode(card, type=ModelConfig) if card else create_probe_config(row["classes"])
        return super().parse_columns(row) | {"config": config, "weights": weights}

    def build_columns(self) -> dict[str, Any]:
        card = json.dumps(asdict(self.config)) if self.config.thresholds else None
        return super().build_columns() | {"weights": self.weights.tolist(), "card": card}

    @cached_property
    def input_config(self) -> ModelConfig:
        """The config with the encoder's input size and interpolation. Loads the encoder."""
        spec = self.engine.spec
        size = spec.size, spec.size
        return replace(self.config, canvas=size, tile=size, interpolation=spec.interpolation)

    def get_exportable_network(self) -> Any:
        from siftlake.training.inference.onnx_export import ExportableEncoder

        return ExportableEncoder(self.resolve_encoder(), self.weights, TASK_SPECS[self.config.task].has_tags)

    def predict_canvases[K](self, images: Iterable[tuple[K, Pixels, Size]]) -> Iterator[tuple[K, Prediction]]:
        pending_keys: deque[K] = deque()

        def iterate_canvases() -> Iterator[Pixels]:
            for key, canvas, _ in images:
                pending_keys.append(key)
                yield canvas

        for embedding in self.engine.embed(iterate_canvases(), "fp32"):
            yield pending_keys.popleft(), next(self._predict_embeddings(embedding[None]))

    def predict_samples(
        self, snapshot: Snapshot, samples: pl.DataFrame, skipped: dict[str, str], cluster: Cluster | None = None
    ) -> Iterator[tuple[int, Prediction]]:
        """Predict from the stored embeddings, and decode only the images that have none."""
        samples = samples.select("id", "content_hash").with_row_index("sample_row")
        if self.pool and self.pool.encoder == self.encoder:
            batches = self.pool.iterate_batches(samples)
        else:
            batches = iterate_vector_batches(snapshot, self.encoder, samples.drop("id"))
        is_predicted = np.zeros(len(samples), bool)
        for batch, embeddings in batches:
            is_predicted[batch["sample_row"].to_numpy()] = True
            yield from zip(batch["sample_row"].to_list(), self._predict_embeddings(embeddings), strict=True)
        unembedded = samples.filter(~is_predicted)
        if not self.encoder_name:
            skipped |= dict.fromkeys(unembedded["id"], f"no vector from {self.encoder}")
            return
        sample_rows = unembedded["sample_row"]
        for row, prediction in super().predict_samples(snapshot, unembedded, skipped, cluster):
            yield sample_rows[row], prediction

    def _predict_embeddings(self, embeddings: Floats) -> Iterator[Prediction]:
        config = self.config
        predict = predict_binary_probabilities if TASK_SPECS[config.task].has_tags else predict_linear_probabilities
        return (config.decode_outputs([row], config.canvas) for row in predict(self.weights, embeddings)[:, None])


def create_probe_model(
    run: Run, pool: EmbeddingPool, config: ModelConfig, weights: Floats, **fields: Any
) -> ProbeModel:
    """Return the probe that `run` fitted on the embeddings of `pool`. `fields` are its remaining fields."""
    return ProbeModel(
        lake=run.lake,
        id=run.record.id,
        dataset=run.record.dataset,
        architecture=PROBE,
        encoder=pool.encoder,
        config=config,
        weights=weights,
        pool=pool,
        **fields,
    )


def create_probe_config(classes: list[str], task: str = CLASSIFY) -> ModelConfig:
    """Return the config of a model of `classes` that takes embeddings, and so has no input size of its own."""
    return ModelConfig.create_square(task, classes, 1)
