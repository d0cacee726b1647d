"""The classifiers that `study noise` compares: an encoder and its initialisation, as a linear probe or fine-tuned."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from siftlake import defaults
from siftlake.arrays import Floats, Ints
from siftlake.budget import TimeBudget
from siftlake.errors import SiftlakeError
from siftlake.lake.queries import get_active_encoder_model
from siftlake.lake.store import make_safe_file_name
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.datasets.embedding_store import embed_sample_subset
from siftlake.pipelines.datasets.image_loading import attach_uris, create_unreadable_error, decode_samples
from siftlake.pipelines.datasets.weight_store import resolve_encoder_source
from siftlake.pipelines.models.base import read_canvas
from siftlake.pipelines.pretraining.trainer import PretrainingConfig, pretrain_backbone, set_up_pretraining
from siftlake.pipelines.studies.trial_store import Study
from siftlake.ssl.encoders import load_encoder
from siftlake.training.runtime import ModelConfig
from siftlake.training.trainers.noise_study import fine_tune_and_predict, fit_probe_and_predict

if TYPE_CHECKING:
    from siftlake.engine.memmap_array import MemmapArray

PRETRAINED, SELF_SUPERVISED, RANDOM = INITIALISATIONS = ("pretrained", "self-supervised", "random")


@dataclass
class NoiseClassifier:
    """One encoder with one initialisation. It is trained again for each trial."""

    study: Study
    pool: EmbeddingPool  # the whole training pool, with the active encoder's embeddings
    samples: pl.DataFrame  # the samples that are trained on or scored
    encoder: str  # empty for the active encoder
    initialisation: str

    def train_and_predict(
        self, train_indices: Ints, labels: Ints, val_indices: Ints, class_count: int, seed: int
    ) -> Floats:
        """Train, and return probabilities of shape (val samples, class_count). The indices refer to `samples`."""
        settings = self.study.settings
        if not settings.epochs:
            groups = encode_categories(self.samples["group_id"][train_indices])
            vectors = self._vectors
            return fit_probe_and_predict(
                vectors[train_indices], labels, groups, vectors[val_indices], class_count, seed
            )
        return fine_tune_and_predict(
            self._encoder_source,
            self._load_images,
            train_indices,
            labels,
            val_indices,
            class_count=class_count,
            from_scratch=self.initialisation == RANDOM,
            epochs=settings.epochs,
            size=settings.size,
            device=settings.device,
            seed=seed,
            checkpoint_path=self.study.checkpoint_directory / "trial.pt",
        )

    @cached_property
    def _vectors(self) -> Floats:
        study = self.study
        if not self.encoder and self.initialisation == PRETRAINED:
            return self.pool.select_samples(self.samples).vectors
        engine = load_encoder(self._encoder_source, study.settings.device)
        return embed_sample_subset(study.run, None, self.samples, engine, len(self.samples), study.progress).vectors

    @cached_property
    def _encoder_source(self) -> str:
        """The weights to load. New weights are created once, from the study's seed, and kept with its checkpoints."""
        study = self.study
        model_name = self.encoder or get_active_encoder_model(study.run.get_snapshot())
        if not model_name:
            raise SiftlakeError(
                "These embeddings came from a file, so there are no weights to start from. Pass --encoder."
            )
        source = resolve_encoder_source(study.run.lake, model_name)
        if self.initialisation == PRETRAINED:
            return source
        directory = study.checkpoint_directory / make_safe_file_name(f"{self.initialisation} {model_name}")
        if not (directory / "encoder").exists():
            self._create_weights(model_name, source, directory)
        return str(directory / "encoder")

    def _create_weights(self, model_name: str, source: str, directory: Path) -> None:
        """Save random or self-supervised weights as `directory/encoder`."""
        study = self.study
        settings = study.settings
        config = PretrainingConfig(
            method=defaults.METHOD,
            backbone=model_name,
            scratch=self.initialisation == RANDOM,
            preset="auto",
            size=settings.size,
            batch=None,
            learning_rate=None,
            minutes=settings.minutes,
            epochs=None,
            device=settings.device,
            devices=1,
        )
        backbone = config.create_backbone(source, study.seed)
        input_side = settings.size or backbone.default_size
        backbone.set_shape(input_side, input_side)
        if self.initialisation == SELF_SUPERVISED:
            real_samples = self.pool.samples.filter("trainable", ~pl.col("synthetic"))
            images = attach_uris(study.run.get_snapshot(), real_samples).unique("content_hash").sort("content_hash")
            budget = TimeBudget(settings.minutes)
            setup = set_up_pretraining(config, backbone, images, directory, budget)
            summary = pretrain_backbone(
                config, backbone, setup, images, images.clear(), directory, budget, study.seed, study.progress
            )
            if summary.failure:
                raise SiftlakeError(
                    f"Pretraining {model_name} failed: {summary.failure}. Try it with `siftlake pretrain`."
                )
        backbone.save(directory / "draft")
        (directory / "draft").rename(directory / "encoder")  # atomic, so a resumed study never loads partial weights

    def _load_images(self, config: ModelConfig) -> "MemmapArray":
        """Return every sample's image at the input size of `config`, decoding them on the first call."""
        from siftlake.engine.memmap_array import load_or_write_rows

        path = self.study.checkpoint_directory / f"images-{config.canvas[0]}.raw"
        samples = attach_uris(self.study.run.get_snapshot(), self.samples)
        decode_failures: dict[str, str] = {}
        decoded_images = decode_samples(samples, lambda file_bytes: read_canvas(config, file_bytes)[0], decode_failures)
        images = load_or_write_rows(path, decoded_images)
        if len(images) < len(self.samples):
            path.unlink()
            raise create_unreadable_error("A study needs every image", decode_failures)
        return images
