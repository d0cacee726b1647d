"""Running the trial of `siftlake.synthetic.trial` on a data set's class labels. It stores no image."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from siftlake.arrays import Floats, Ints
from siftlake.budget import TimeBudget
from siftlake.commands.models import FillOptions
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.synthetic.plan import GenerationPlan
from siftlake.progress import track_progress
from siftlake.synthetic.requests import GenerationMethod, GenerationRequest
from siftlake.synthetic.trial import (
    MIN_EPISODE_COUNT,
    Episode,
    TrialScore,
    plan_episodes,
    score_episodes,
    summarise_trial,
)

if TYPE_CHECKING:
    from siftlake.pipelines.synthetic.generation import ImageGenerator

MAX_CLASSES = 20
MAX_SAMPLES_PER_CLASS = 200
VARIANTS_PER_SOURCE = 3
CPU_DIFFUSION_VARIANTS_PER_SOURCE = 1  # keeps the trial within a minute
TIME_FRACTION = 0.4  # of the budget; each method omits the episodes that exceed its equal part of that


class MethodTrial:
    """Tests generation methods on the largest classes among the sources of `plan`."""

    def __init__(self, plan: GenerationPlan, options: FillOptions) -> None:
        self._plan, self._options = plan, options
        samples = plan.sources.samples.with_row_index("row").sample(fraction=1, shuffle=True, seed=options.seed)
        largest_labels = samples["label"].value_counts().sort("count", "label", descending=True)["label"][:MAX_CLASSES]
        self._samples = samples.filter(
            pl.col("label").is_in(largest_labels.implode()),
            pl.int_range(pl.len()).over("label") < MAX_SAMPLES_PER_CLASS,
        )
        self._labels = encode_categories(self._samples["label"])
        self._vectors = plan.sources.vectors[self._samples["row"].to_numpy()]
        rare_class_size = min(len(plan.rows_by_class[label]) for label in plan.deficits)
        groups = encode_categories(self._samples["group_id"])
        self._episodes = plan_episodes(self._labels, groups, rare_class_size, options.seed)

    def score_methods(
        self, methods: list[GenerationMethod], generator: "ImageGenerator", budget: TimeBudget
    ) -> list[TrialScore]:
        """Return a score for each of `methods`, or none if the classes are too small for a trial."""
        if not self._episodes:
            return []
        baseline_scores = score_episodes(self._episodes, self._labels, partial(self._predict_test_rows, {}))
        trial_scores = []
        for method in methods:
            is_slow = method.uses_diffusion and self._options.device == "cpu"
            batches = self._plan_batches(CPU_DIFFUSION_VARIANTS_PER_SOURCE if is_slow else VARIANTS_PER_SOURCE)
            step = f"Testing {method.name} on the common classes"
            batches = track_progress(batches, step, len(self._episodes), self._options.progress)
            batches = budget.iterate_within(TIME_FRACTION / len(methods), batches, MIN_EPISODE_COUNT)
            variants, episode_count = self._generate_variants(method, generator, batches)
            scores = score_episodes(
                self._episodes[:episode_count], self._labels, partial(self._predict_test_rows, variants)
            )
            generated_count = sum(map(len, variants.values()))
            trial_scores.append(summarise_trial(method.name, generated_count, scores, baseline_scores[:episode_count]))
        return trial_scores

    def _generate_variants(
        self, method: GenerationMethod, generator: "ImageGenerator", batches: Iterable[list[GenerationRequest]]
    ) -> tuple[dict[int, list[Floats]], int]:
        """Return the embeddings of the generated images by their source's row in the plan, and the batch count."""
        variants, batch_count = defaultdict(list), 0
        for batch in batches:
            images, embeddings = generator.render_and_embed(replace(self._plan, method=method), batch)
            for image, embedding in zip(images, embeddings, strict=True):
                variants[image.request.source_row].append(embedding)
            batch_count += 1
        return variants, batch_count

    def _plan_batches(self, variant_count: int) -> Iterator[list[GenerationRequest]]:
        rng = np.random.default_rng(self._options.seed)
        for episode in self._episodes:
            yield [
                GenerationRequest(0, label, row, row, int(rng.integers(2**62)), variant)
                for label, row in self._samples[episode.source_rows].select("label", "row").iter_rows()
                for variant in range(variant_count)
            ]

    def _predict_test_rows(self, variants: Mapping[int, list[Floats]], episode: Episode) -> Ints:
        from siftlake.training.trainers.long_tail import fit_long_tail_probe

        generated = [vector for row in self._samples["row"][episode.source_rows] for vector in variants.get(row, ())]
        vectors = np.vstack([self._vectors[episode.train_rows], *generated])
        labels = self._labels[np.append(episode.train_rows, episode.source_rows[:1].repeat(len(generated)))]
        is_synthetic = np.arange(len(labels)) >= len(episode.train_rows)
        probe = fit_long_tail_probe(vectors, labels, is_synthetic, int(self._labels.max()) + 1)
        return np.asarray(probe.predict_probabilities(self._vectors[episode.test_rows]).argmax(axis=1))
