"""The training loop, on Lightning Fabric.

All randomness is derived from the seed and the step index, so a resumed run gives the same weights as an
uninterrupted one.
"""

import itertools
import logging
import math
import time
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.strategies.ddp import DDPStrategy

from siftlake.arrays import Ints
from siftlake.engine.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from siftlake.engine.cuda_graph import StepQueue
from siftlake.engine.curve_logging import CurveLogger
from siftlake.engine.devices import DeviceConfig, translate_memory_errors
from siftlake.engine.trainable_module import Schedule, TrainableModule, TrainingState
from siftlake.engine.training_step import TrainingStep, move_module
from siftlake.engine.weight_average import WeightAverage
from siftlake.parallel import map_in_threads
from siftlake.progress import Progress

CHECKPOINT_SECONDS = 30
MIN_GRAPH_STEPS, MIN_GRAPH_SECONDS = 50, 2  # a shorter run does not repay the capture of a CUDA graph
MAX_VALIDATION_TIME_FRACTION = 0.15  # under a time limit, validations are skipped while they exceed this fraction
DIVERGENCE_MESSAGE = "the loss is no longer a finite number"
DATA_RNG_STREAM, TORCH_RNG_STREAM = 1, 2


class TrainingLoop:
    """The training loop of one process. Only rank 0 measures time, validates and writes checkpoints."""

    @translate_memory_errors()
    def __init__(
        self, module: TrainableModule, schedule: Schedule, device_config: DeviceConfig, checkpoint_path: Path
    ) -> None:
        setup_start_time = time.monotonic()
        self.module = module
        self.schedule = schedule
        self.checkpoint_path = checkpoint_path
        self.fabric = _launch_fabric(device_config)
        self.batch_size = max(1, min(schedule.batch_size, module.row_count // device_config.device_count))
        self.steps_per_epoch = max(1, module.row_count // (self.batch_size * device_config.device_count))
        move_module(module.train(), self.fabric.device)
        module.upload_data(self.fabric.device)
        self.step = self._create_step()
        self.step_queue = StepQueue(self.fabric.device)
        self.average = WeightAverage(module, schedule.averaging_fraction)
        self.state = TrainingState()
        self.best_weights: dict[str, torch.Tensor] = {}
        if checkpoint := load_checkpoint(checkpoint_path):
            self._restore_checkpoint(checkpoint)
        self.start_time = setup_start_time - self.state.seconds
        self.state.setup_seconds += self._update_clock()

    @translate_memory_errors()
    def run(self, progress_label: str, progress: Progress) -> TrainingState:
        """Train until the schedule ends, early stopping applies or a validation reports a failure."""
        # Gloo shares the state between the hosts' processes. Through NCCL, every step would wait for the device.
        state_group: Any = torch.distributed.new_group(backend="gloo") if self.fabric.world_size > 1 else None
        last_save_seconds = self.state.seconds
        curve_logger = CurveLogger(progress_label)
        curve_logger.log_validations(self.state)
        batches = map_in_threads(self._load_batch, itertools.count(self.state.steps), max_threads=2)
        while not self.state.is_finished:
            self._run_step(next(batches))
            if self.fabric.is_global_zero:
                self._advance_schedule()
                if self.state.is_finished or self.state.seconds - last_save_seconds > CHECKPOINT_SECONDS:
                    self._save_checkpoint()
                    last_save_seconds = self.state.seconds
                curve_logger.log_step(self.state, self.step.loss_sum, self.step.loss_count)
                progress(progress_label, int(100 * self.state.schedule_fraction), 100)
            if state_group is not None:
                states = [self.state]
                torch.distributed.broadcast_object_list(states, 0, state_group)
                self.state = states[0]
        return self.state

    def _create_step(self) -> TrainingStep:
        if self.fabric.world_size == 1:
            step_count = self.schedule.epochs * self.steps_per_epoch
            is_long = step_count >= MIN_GRAPH_STEPS and self.schedule.seconds >= MIN_GRAPH_SECONDS
            return TrainingStep(self.module, use_graph=is_long)
        non_persistent_names = dict(self.module.named_buffers()).keys() - self.module.state_dict().keys()
        vars(self.module)["_ddp_params_and_buffers_to_ignore"] = non_persistent_names
        return TrainingStep(self.module, self.fabric.setup_module(self.module, move_to_device=False))

    def _get_batch_indices(self, step: int) -> Ints:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        permutation = _get_epoch_permutation(self.schedule.seed, epoch, self.module.row_count)
        start = (step_in_epoch * self.fabric.world_size + self.fabric.global_rank) * self.batch_size
        return np.sort(permutation.take(range(start, start + self.batch_size), mode="wrap"))

    def _create_rng(self, step: int, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.schedule.seed, step, self.fabric.global_rank, stream])

    def _load_batch(self, step: int) -> list[Any]:
        batch = self.module.load_batch(self._get_batch_indices(step), self._create_rng(step, DATA_RNG_STREAM))
        is_cuda = self.fabric.device.type == "cuda"
        return [item.pin_memory() if is_cuda and isinstance(item, torch.Tensor) else item for item in batch]

    def _run_step(self, batch: list[Any]) -> None:
        state = self.state
        seed = int(self._create_rng(state.steps, TORCH_RNG_STREAM).integers(2**63))
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` records a stack trace for each absent backend
        if self.fabric.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        self.step.run(batch, state.schedule_fraction)
        self.average.update(state.steps)
        self.step_queue.add_step(state.step_seconds / state.steps if state.steps else math.inf)
        state.steps += 1
        state.captured_steps += self.step.is_captured

    def _update_clock(self) -> float:
        """Wait for the device, update the elapsed time, and return its increase."""
        self.step_queue.wait_until_empty()
        previous_seconds, self.state.seconds = self.state.seconds, time.monotonic() - self.start_time
        return self.state.seconds - previous_seconds

    def _advance_schedule(self) -> None:
        """Update the state after a step, validate if that is due, and restore the best weights at the end."""
        state, schedule = self.state, self.schedule
        previous_fraction = state.schedule_fraction
        state.epochs = state.steps / self.steps_per_epoch
        state.seconds = time.monotonic() - self.start_time
        final_validation_seconds = state.validation_seconds / max(1, len(state.curve))
        time_fraction = (state.seconds + final_validation_seconds) / max(schedule.seconds, 1e-9)
        fraction = min(1.0, max(previous_fraction, state.epochs / schedule.epochs, time_fraction))
        state.schedule_fraction = fraction
        state.is_finished = fraction == 1
        is_due = int(fraction * schedule.validation_count) > int(previous_fraction * schedule.validation_count)
        is_within_budget = state.validation_seconds <= MAX_VALIDATION_TIME_FRACTION * fraction * schedule.seconds
        if state.is_finished or (is_due and is_within_budget):
            self._update_clock()
            with self.average.apply_temporarily():
                self._run_validation()
            state.validation_seconds += self._update_clock()
        if state.is_finished:
            self.average.copy_to_module()
            if self.best_weights:
                self.module.load_state_dict(self.best_weights)

    def _run_validation(self) -> None:
        state = self.state
        mean_loss = self.step.collect_mean_loss()
        if not math.isfinite(mean_loss):
            state.failure = DIVERGENCE_MESSAGE
            state.is_finished = True
            return
        result = self.module.run_validation(state, mean_loss)
        row = {"epoch": round(state.epochs, 2), "seconds": round(state.seconds, 1), "loss": mean_loss}
        state.curve.append(row | result.metrics)
        if result.score is not None:
            self._record_score(result.score)
        state.failure = result.failure
        state.is_finished |= bool(result.failure) or state.validations_since_best >= self.schedule.patience

    def _record_score(self, score: float) -> None:
        """A score within the tolerance of the best replaces the kept weights, but counts towards early stopping."""
        state = self.state
        is_improvement = state.best_score is None or score > state.best_score
        state.validations_since_best = 0 if is_improvement else state.validations_since_best + 1
        state.best_score = score if state.best_score is None else max(score, state.best_score)
        if score >= state.best_score - self.schedule.score_tolerance:
            state.selected_score = score
            self.best_weights = {name: value.to("cpu", copy=True) for name, value in self.module.state_dict().items()}

    def _save_checkpoint(self) -> None:
        self._update_clock()
        weights, state = self.module.state_dict(), self.state
        if state.is_finished:
            checkpoint = Checkpoint(weights, {}, [], {}, state)
        else:
            checkpoint = Checkpoint(weights, self.step.get_state(), self.average.averages, self.best_weights, state)
        save_checkpoint(self.checkpoint_path, checkpoint)
        state.checkpoint_seconds += self._update_clock()

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.module.load_state_dict(checkpoint.weights)
        self.state = replace(checkpoint.state, resumed=True)
        if not self.state.is_finished:
            self.step.load_state(checkpoint.step_state)
            self.average.load_averages(checkpoint.averaged_weights)
            self.best_weights = checkpoint.best_weights


@lru_cache(maxsize=2)
def _get_epoch_permutation(seed: int, epoch: int, row_count: int) -> Ints:
    return np.random.default_rng([seed, epoch]).permutation(row_count)


def _launch_fabric(device_config: DeviceConfig) -> Fabric:
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    # `TrainingStep` applies mixed precision. Fabric's would also round the batch's coordinates to 16 bits.
    fabric = Fabric(
        accelerator=device_config.device,
        devices=device_config.device_count,
        strategy=DDPStrategy(find_unused_parameters=True) if device_config.device_count > 1 else "auto",
        plugins=LightningEnvironment(),  # otherwise Lightning treats the tasks of a SLURM job as its own processes
    )
    fabric.launch()
    return fabric
