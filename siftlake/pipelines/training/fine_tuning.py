"""Fine-tuning a network on training data: planning, decoding the images, racing close candidates, and fitting."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import polars as pl

from siftlake.arrays import get_evenly_spaced_indices
from siftlake.budget import TimeBudget, load_or_compute_json
from siftlake.devices import resolve_device
from siftlake.engine.devices import DeviceConfig, translate_memory_errors, use_seed
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.weight_store import resolve_encoder_source
from siftlake.pipelines.models.architectures import ARCHITECTURES, REGIONS
from siftlake.pipelines.models.base import SHORT_HASH
from siftlake.pipelines.models.network_model import NetworkModel
from siftlake.pipelines.training.calibration import calibrate_network
from siftlake.pipelines.training.candidate import Candidate
from siftlake.pipelines.training.config import TrainSettings
from siftlake.pipelines.training.datasets import MultiTaskSplitData, SplitData
from siftlake.pipelines.training.flip_policy import TRAINING_FLIPS, decide_training_flips
from siftlake.pipelines.training.planning import load_or_create_plans, profile_data
from siftlake.pipelines.training.training_data import TrainingData
from siftlake.progress import Progress
from siftlake.tasks import TASK_SPECS
from siftlake.training.data.dataset import ResizedImageDataset
from siftlake.training.data.flip_decision import describe_flips
from siftlake.training.networks.base import EncoderHeadNetwork, Network
from siftlake.training.networks.factory import create_network
from siftlake.training.planning.plan import TrainingPlan
from siftlake.training.planning.throughput import measure_prediction_seconds
from siftlake.training.trainers.fine_tuner import FineTuner, FineTuningConfig
from siftlake.training.trainers.region_svm import fit_regions
from siftlake.training.trainers.stage_result import StageResult

# Fractions of the budget.
VALIDATION_TIME_FRACTION = 0.02  # for one pass over the val images
PREDICTION_TIME_FRACTION = 0.1  # for predicting every selected sample
RACE_TIME_FRACTION = 0.07  # for each candidate
MIN_TRAINING_TIME_FRACTION = 0.3  # even if the held-out samples alone would take longer than the budget
MIN_VAL_IMAGES, MAX_VAL_IMAGES = 20, 2000  # that monitor the training
MIN_RACE_SECONDS, MIN_RACE_VAL_IMAGES = 15, 10  # with less, the scores of a race are mostly noise
STORING_SECONDS = 3  # reserved for writing the model to the lake


class PreparedPlan(NamedTuple):
    """A plan with its network and its decoded training images."""

    tuner: FineTuner
    seconds_per_image: float  # to decode and predict one sample


@translate_memory_errors()
def fit_network(
    run: Run,
    all_data: list[TrainingData],
    settings: TrainSettings,
    encoder: str,
    checkpoint_directory: Path,
    budget: TimeBudget,
    progress: Progress,
) -> list[Candidate[NetworkModel]]:
    """Fine-tune a network, and return an unsaved model for each of `all_data`.

    `encoder` is the requested or else the active one. Several label sets must all have class labels, and are trained
    as one multi-task network.
    """
    with use_seed(run.record.seed or 0):
        return NetworkFitter(run, all_data, settings, checkpoint_directory, budget, progress).fit(encoder)


class NetworkFitter:
    """The state of one `fit_network` call. Every decision that depends on the clock is stored in `directory`."""

    def __init__(
        self,
        run: Run,
        all_data: list[TrainingData],
        settings: TrainSettings,
        directory: Path,
        budget: TimeBudget,
        progress: Progress,
    ) -> None:
        self.run, self.all_data, self.settings = run, all_data, settings
        self.directory, self.budget, self.progress = directory, budget, progress
        self.seed = run.record.seed or 0
        self.device_config = DeviceConfig(resolve_device(settings.device), settings.devices)
        self.train_split = self._load_split(
            "train", lambda data: data.train_samples.sample(fraction=1, shuffle=True, seed=self.seed)
        )
        self.profile = profile_data(self.train_split, len(all_data[0].holdout_samples))
        self.notes: list[str] = []

    def fit(self, encoder: str) -> list[Candidate[NetworkModel]]:
        self.progress("Planning", 0, 0)
        device = self.device_config.device
        plans = load_or_create_plans(
            self.profile, self.settings, encoder, device, self._build_network, self.directory, self.budget
        )
        race_seconds = RACE_TIME_FRACTION * self.budget.seconds
        can_race = (
            MIN_RACE_SECONDS <= race_seconds < math.inf and len(self.all_data[0].val_samples) >= MIN_RACE_VAL_IMAGES
        )
        candidates = [self._prepare_plan(plan, index) for index, plan in enumerate(plans if can_race else plans[:1])]
        val_datasets = self._build_val_datasets(candidates)
        winner_index, stages = self._race(candidates, val_datasets, race_seconds) if len(candidates) > 1 else (0, [])
        winner, val_dataset = candidates[winner_index], val_datasets[winner_index]
        tuner = winner.tuner
        can_predict_all, reserved_seconds = self._plan_predictions(winner, val_dataset)
        if self.settings.architecture == REGIONS:
            stages += fit_regions(
                tuner.network, tuner.loader.dataset, val_dataset, self.budget, self.seed, self.progress
            )
        else:
            seconds = self.budget.get_remaining_seconds(reserved_seconds, MIN_TRAINING_TIME_FRACTION)
            stages.append(tuner.fit("final", seconds, val_dataset, winner.seconds_per_image))
        plan = tuner.plan
        if self.settings.architecture not in ARCHITECTURES:
            plan = replace(plan, encoder=self.settings.architecture)
        models = self._create_models(tuner, val_dataset)
        return [Candidate(model, stages, self.notes, can_predict_all, plan=plan) for model in models]

    def _load_split(self, name: str, get_samples: Callable[[TrainingData], pl.DataFrame]) -> SplitData:
        splits = [SplitData(self.run.get_snapshot(), data, get_samples(data), name) for data in self.all_data]
        return MultiTaskSplitData(splits, self.seed) if len(splits) > 1 else splits[0]

    def _build_network(self, encoder: str) -> Network:
        source = resolve_encoder_source(self.run.lake, encoder)
        with use_seed(self.seed):
            return create_network(self.settings.task, source, self.settings.architecture).to(self.device_config.device)

    def _prepare_plan(self, plan: TrainingPlan, index: int) -> PreparedPlan:
        directory, settings = self.directory / f"plan-{index}", self.settings
        directory.mkdir(exist_ok=True)
        config, network = plan.create_model_config(self.profile), self._build_network(plan.encoder)
        network.retrains_encoder = plan.retrains_encoder
        if not plan.needs_last_stage:
            network.skip_last_stage()
        with use_seed(self.seed):
            network.configure(config)
            module_class = self.train_split.prepare_network(network)
        start_seconds = self.budget.get_elapsed_seconds()
        dataset = self.train_split.build_dataset(config, directory, self.budget, self.progress)
        seconds_per_image = (self.budget.get_elapsed_seconds() - start_seconds) / len(dataset.images)
        seconds_per_image += measure_prediction_seconds(network, dataset, self.profile.typical_size)
        dataset = replace(dataset, flips=self._decide_flips(dataset, network))
        tuning_config = FineTuningConfig(
            device_config=self.device_config,
            loss_name=settings.loss,
            seed=self.seed,
            epochs=settings.epochs,
            module_class=module_class,
        )
        tuner = FineTuner(network, plan, dataset, tuning_config, directory, self.progress)
        return PreparedPlan(tuner, seconds_per_image)

    def _decide_flips(self, dataset: ResizedImageDataset, network: Network) -> tuple[bool, bool]:
        """Return whether horizontal and vertical flips are allowed, and set the summary's note on them."""
        if self.settings.architecture == REGIONS:  # it is fitted on unaugmented tiles
            return False, False
        if (flips := self.settings.flips) is not None:
            self.notes = [f"Flips: horizontal and vertical {'on' if flips else 'off'}, as requested."]
            return flips, flips
        self.progress("Testing which flips preserve the labels", 0, 0)
        samples = self.train_split.samples[dataset.images.source_indices]
        backbone = network.backbone if isinstance(network, EncoderHeadNetwork) else None
        decision = load_or_compute_json(
            self.directory / "flips.json", lambda: decide_training_flips(dataset, samples, backbone, self.budget)
        )
        self.notes = [describe_flips(decision)]
        horizontal, vertical = (decision[flip] is None for flip in TRAINING_FLIPS)
        return horizontal, vertical

    def _build_val_datasets(self, candidates: list[PreparedPlan]) -> list[ResizedImageDataset | None]:
        """Decode the same val samples for each candidate, as many as the slowest can afford."""
        seconds_per_image = max(candidate.seconds_per_image for candidate in candidates)
        affordable_count = VALIDATION_TIME_FRACTION * self.budget.seconds / seconds_per_image
        count = int(min(MAX_VAL_IMAGES, max(MIN_VAL_IMAGES, affordable_count)))
        count = load_or_compute_json(self.directory / "val.json", count)
        split = self._load_split(
            "val", lambda data: data.val_samples[get_evenly_spaced_indices(len(data.val_samples), count)]
        )
        return [
            split.build_dataset(tuner.loader.dataset.config, tuner.directory, self.budget, self.progress)
            if len(split.samples)
            else None
            for tuner, _ in candidates
        ]

    def _race(
        self, candidates: list[PreparedPlan], val_datasets: list[ResizedImageDataset | None], seconds: float
    ) -> tuple[int, list[StageResult]]:
        """Train each candidate for `seconds`, and return the index of the best on val. It keeps its weights."""
        stages = [
            replace(
                tuner.fit("race", seconds, val_dataset, math.inf), name=f"a trial of {tuner.plan.encoder}", kept=False
            )
            for (tuner, _), val_dataset in zip(candidates, val_datasets, strict=True)
        ]
        winner_index = max(range(len(stages)), key=lambda index: stages[index].val or 0)
        stages[winner_index] = replace(stages[winner_index], kept=True)
        return winner_index, stages

    def _plan_predictions(self, winner: PreparedPlan, val_dataset: ResizedImageDataset | None) -> tuple[bool, float]:
        """Return whether the budget allows predicting every selected sample, and the seconds to reserve for the end."""
        data, seconds_per_image = self.all_data[0], winner.seconds_per_image * len(self.all_data)
        can_predict_all = (
            seconds_per_image * len(data.selected_samples) < PREDICTION_TIME_FRACTION * self.budget.seconds
        )
        image_count = len(data.selected_samples if can_predict_all else data.holdout_samples)
        if val_dataset and not TASK_SPECS[data.task].has_mask and not winner.tuner.plan.frozen:
            image_count += len(val_dataset.images)  # for calibration
        return can_predict_all, STORING_SECONDS + seconds_per_image * image_count

    def _create_models(self, tuner: FineTuner, val_dataset: ResizedImageDataset | None) -> list[NetworkModel]:
        self.progress("Calibrating", 0, 0)
        train_dataset, record = tuner.loader.dataset, self.run.record
        training_hashes = self.train_split.samples[train_dataset.images.source_indices].select(SHORT_HASH).to_series()
        val_maps = tuner.cache.val_maps if tuner.cache and len(self.all_data) == 1 else None
        networks = self.train_split.split_by_label_set(tuner.network, train_dataset, val_dataset)
        return [
            NetworkModel(
                lake=self.run.lake,
                id=record.id,
                dataset=record.dataset,
                label_set=data.label_set,
                architecture=self.settings.architecture,
                encoder=tuner.plan.encoder,
                config=calibrate_network(trained, val_maps),
                training_hashes=training_hashes,
                background=data.background,
                device=self.settings.device,
                unsaved_network=trained.network,
            )
            for data, trained in zip(self.all_data, networks, strict=True)
        ]
