"""Generation of fills: render the planned images, embed and filter them, and store them."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from siftlake.arrays import Floats
from siftlake.budget import TimeBudget, load_or_compute_json
from siftlake.lake.writing import Run
from siftlake.pipelines.synthetic.diffusion import Diffuser
from siftlake.pipelines.synthetic.plan import GenerationPlan
from siftlake.pipelines.synthetic.rendering import RenderedImage, render_batch
from siftlake.pipelines.synthetic.writer import GeneratedSampleWriter
from siftlake.ssl.precision import Engine, select_precision
from siftlake.synthetic.filtering import SyntheticImageFilter
from siftlake.synthetic.requests import GenerationRequest, plan_batches

FINE_TUNING_TIME_FRACTION = 0.25
CALIBRATION_IMAGE_COUNT = 4  # on which the encoder's precision is selected


@dataclass
class ImageGenerator:
    """Executes a `GenerationPlan` within a run."""

    run: Run
    diffuser: Diffuser
    encoder: Engine  # the one that embedded the real samples
    image_filter: SyntheticImageFilter
    _precision: str | None = field(default=None, init=False)  # the encoder's, selected on the first batch

    def generate_fills(
        self, plan: GenerationPlan, checkpoint_directory: Path, budget: TimeBudget, reserved_seconds: float
    ) -> None:
        """Generate and store fills until `plan` is met or only `reserved_seconds` of `budget` remain.

        A resumed run skips the requests that it has already stored.
        """
        options = self.diffuser.options
        stored = self.run.get_snapshot().query_frame(
            "SELECT number, label, fault FROM _fills WHERE run = ?", self.run.record.id
        )
        stored_numbers = set(stored["number"])
        passed_labels = stored.filter(pl.col("fault").is_null())["label"].to_list()
        attempt_counts = plan.count_attempts()
        target_counts = {label: min(deficit, attempt_counts[label]) for label, deficit in plan.deficits.items()}
        remaining = {label: count - passed_labels.count(label) for label, count in target_counts.items()}
        total_count = sum(target_counts.values())

        time_limit_path = checkpoint_directory / "adapting.json"
        fine_tuning_seconds = load_or_compute_json(time_limit_path, FINE_TUNING_TIME_FRACTION * budget.seconds)
        self.diffuser.fine_tune(plan, checkpoint_directory, fine_tuning_seconds)
        writer = self._create_writer(plan)
        deadline = budget.get_elapsed_seconds() + budget.get_remaining_seconds(reserved_seconds, min_fraction=0.1)
        for planned_batch in plan_batches(plan.rows_by_class, attempt_counts, options.seed):
            label = planned_batch[0].label
            batch = [request for request in planned_batch if request.number not in stored_numbers]
            batch = batch[: remaining[label] * (2 if plan.is_filtered else 1)]  # allows for the filter to reject half
            if not batch:
                continue
            images, embeddings = self.render_and_embed(plan, batch)
            reasons = self._find_rejection_reasons(plan, images, embeddings)
            for image, embedding, reason in zip(images, embeddings, reasons, strict=True):
                if remaining[label]:
                    writer.add_image(image, embedding, reason)
                    remaining[label] -= reason is None
            writer.commit_if_due()
            options.progress("Generating images", total_count - sum(remaining.values()), total_count)
            if budget.get_elapsed_seconds() > deadline:
                break
        writer.commit()

    def render_and_embed(
        self, plan: GenerationPlan, batch: list[GenerationRequest]
    ) -> tuple[list[RenderedImage], list[Floats]]:
        """Return the images for the requests of one class that can be met, and their embeddings."""
        images = list(render_batch(plan, batch, self.diffuser))
        if not images:
            return [], []
        inputs = [self.encoder.spec.prepare(image.data) for image in images]
        if self._precision is None:
            self._precision = select_precision(self.encoder, inputs[:CALIBRATION_IMAGE_COUNT], "auto")[0]
        return images, list(self.encoder.embed(inputs, self._precision))

    def _find_rejection_reasons(
        self, plan: GenerationPlan, images: list[RenderedImage], embeddings: list[Floats]
    ) -> list[str | None]:
        if not (images and plan.is_filtered):
            return [None] * len(images)
        source_embeddings = plan.sources.vectors[[image.source_rows[0] for image in images]]
        class_index = plan.get_class_index(images[0].request.label)
        return self.image_filter.find_rejection_reasons(np.stack(embeddings), source_embeddings, class_index)

    def _create_writer(self, plan: GenerationPlan) -> GeneratedSampleWriter:
        diffuser, settings, model_name = self.diffuser, vars(plan.method).copy(), None
        if plan.method.uses_diffusion:
            step_count = diffuser.get_step_count(plan.method.strength)
            settings |= {"steps": step_count, "size": diffuser.side, "prompt": diffuser.options.prompt}
            model_name = diffuser.model_name
        return GeneratedSampleWriter(self.run, plan, self.encoder.spec.key, model_name, json.dumps(settings))
