"""The base class of models: what every model stores in the lake, and how it predicts."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import polars as pl

from siftlake import defaults
from siftlake.arrays import Pixels
from siftlake.cluster import Cluster
from siftlake.errors import SiftlakeError
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.lake.writing import Run
from siftlake.media.image import decode_image
from siftlake.pipelines.datasets.image_loading import Loader, attach_uris, map_images
from siftlake.training.runtime import ModelConfig, Prediction, Size

# The first 60 bits of a content hash.
SHORT_HASH = pl.col("content_hash").str.head(15).str.to_integer(base=16)


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    """A row of the `models` table that can predict. `architectures.ARCHITECTURES` maps each row to its subclass."""

    has_weights: ClassVar[bool] = True  # False if it cannot predict from an image

    lake: Lake
    id: str  # the id of the run that trained it
    dataset: str | None  # the data set that it was trained on
    label_set: str
    architecture: str
    encoder: str  # the key of its input embeddings, or the name of a network's initial weights
    config: ModelConfig
    training_hashes: pl.Series  # SHORT_HASH of each image that it was fitted on
    background: bool = False  # whether the void pixels of masks are a class
    majority_class: str | None = None  # the most frequent class in training
    device: str = defaults.DEVICE

    @classmethod
    def parse_columns(cls, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return the constructor arguments that a stored `row` holds. Subclasses add those of their own fields."""
        return {
            "label_set": row["label_set"],
            "encoder": row["encoder"],
            "training_hashes": pl.Series(row["seen"] or [], dtype=pl.Int64),
            "background": bool(row["background"]),
            "majority_class": row["commonest"],
        }

    def build_columns(self) -> dict[str, Any]:
        """Return the values to store, by column name. Subclasses fill in the columns that are None here."""
        return {
            "dataset": self.dataset,
            "label_set": self.label_set,
            "architecture": self.architecture,
            "encoder": self.encoder,
            "task": self.config.task,
            "classes": self.config.classes,
            "background": self.background,
            "commonest": self.majority_class,
        } | dict.fromkeys(("source", "weights", "folder", "card"))

    def store(self, run: Run, metrics: dict[str, Any], promoted: bool) -> None:
        """Write the model and its `metrics` by split to the lake. A `promoted` model becomes the current one."""
        row = self.build_columns() | {"metrics": json.dumps(metrics), "promoted": promoted}
        rows = pl.DataFrame([row]).with_columns(seen=self.training_hashes.implode())
        run.write("models", rows)
        run.write("model_cards", rows)

    def create_no_weights_error(self) -> SiftlakeError:
        """Return the error for a command that needs `has_weights`."""
        return SiftlakeError(
            f"{self.id} is imported, so the lake has its predictions and not its weights. Pass --model with a trained "
            "model, or add predictions with `siftlake import-predictions`."
        )

    @property
    def input_config(self) -> ModelConfig:
        """The config with the canvas and tile sizes that images must be resized to."""
        return self.config

    def get_image_reader(self) -> Callable[[bytes], tuple[Pixels, Size]]:
        """Return a function from an image file's bytes to the model's input canvas and the image's own size."""
        return partial(read_canvas, self.input_config)

    def get_exportable_network(self) -> Any:
        """Return a torch module from tiles to the task's outputs, for the ONNX export."""
        raise SiftlakeError(f"A {self.architecture} model has no network to export.")

    @abstractmethod
    def predict_canvases[K](self, images: Iterable[tuple[K, Pixels, Size]]) -> Iterator[tuple[K, Prediction]]:
        """Yield `(key, prediction)` for each `(key, canvas, original size)` of `images`, in order."""

    def predict_samples(
        self, snapshot: Snapshot, samples: pl.DataFrame, skipped: dict[str, str], cluster: Cluster | None = None
    ) -> Iterator[tuple[int, Prediction]]:
        """Yield `(row index, prediction)` for the rows of `samples`, in any order.

        `samples` has `id` and `content_hash`. Each sample that cannot be predicted is added to `skipped`, with the
        reason. Images are decoded and predicted on `cluster` if one is passed.
        """
        if samples.is_empty():
            return
        images = attach_uris(snapshot, samples.select("id", "content_hash").with_row_index("sample_row"))
        sample_rows = images["sample_row"]
        # A copy has none of the cached properties, so loaded weights are not pickled for the cluster.
        model = replace(self) if cluster and cluster.address else self
        for image_row, prediction in map_images(images, partial(_predict_images, model), skipped, cluster or Cluster()):
            yield sample_rows[image_row], prediction


def _predict_images(model: Model, load_images: Loader) -> Iterator[tuple[int, Prediction]]:
    return model.predict_canvases((row, canvas, size) for row, (canvas, size) in load_images(model.get_image_reader()))


def read_canvas(config: ModelConfig, data: bytes) -> tuple[Pixels, Size]:
    """Decode the image file `data`, and return it resized to `config.canvas` with its original (height, width)."""
    image = decode_image(data, min_shorter_side=2 * max(config.canvas))
    return config.resize_image(image.rgb), (image.height, image.width)
