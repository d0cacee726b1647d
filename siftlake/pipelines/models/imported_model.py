"""Models that have no weights, only the predictions that `import_predictions` stored."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import msgspec
import polars as pl

from siftlake.arrays import Pixels
from siftlake.cluster import Cluster
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.stored_predictions import load_stored_predictions
from siftlake.training.runtime import ModelConfig, Prediction, Size


@dataclass(frozen=True, kw_only=True)
class ImportedModel(Model):
    """Its `id` is the name that it was imported under. The sizes in its `config` are placeholders."""

    has_weights = False

    @classmethod
    def parse_columns(cls, row: Mapping[str, Any]) -> dict[str, Any]:
        return super().parse_columns(row) | {"config": msgspec.json.decode(row["card"], type=ModelConfig)}

    def build_columns(self) -> dict[str, Any]:
        return super().build_columns() | {"source": self.id, "card": json.dumps(asdict(self.config))}

    def predict_canvases[K](self, images: Iterable[tuple[K, Pixels, Size]]) -> Iterator[tuple[K, Prediction]]:
        raise self.create_no_weights_error()

    def predict_samples(
        self, snapshot: Snapshot, samples: pl.DataFrame, skipped: dict[str, str], cluster: Cluster | None = None
    ) -> Iterator[tuple[int, Prediction]]:
        """Yield the stored predictions. A sample that has none is omitted."""
        return load_stored_predictions(snapshot, self, samples)
