"""The entry point for training a module on one or several devices."""

from dataclasses import replace
from pathlib import Path

from siftlake.engine.checkpoint import load_checkpoint
from siftlake.engine.curve_logging import CurveLogger
from siftlake.engine.devices import DeviceConfig, use_seed
from siftlake.engine.distributed import fit_in_processes
from siftlake.engine.trainable_module import Schedule, TrainableModule, TrainingState
from siftlake.engine.training_loop import TrainingLoop
from siftlake.progress import Progress, ignore_progress


def fit_module(
    module: TrainableModule,
    schedule: Schedule,
    device_config: DeviceConfig,
    checkpoint_path: Path,
    progress_label: str,
    progress: Progress = ignore_progress,
) -> TrainingState:
    """Train `module` in place and return the final state. Training resumes from `checkpoint_path` if that is valid.

    `progress` receives `progress_label` and the completed percentage after each step.
    """
    if device_config.device_count == 1:
        with use_seed(schedule.seed):
            return TrainingLoop(module, schedule, device_config, checkpoint_path).run(progress_label, progress)
    is_resumed = load_checkpoint(checkpoint_path) is not None
    fit_in_processes(module, schedule, device_config, checkpoint_path, progress_label, progress)
    checkpoint = load_checkpoint(checkpoint_path)
    assert checkpoint is not None
    CurveLogger(progress_label).log_validations(checkpoint.state)  # the other processes have no loggers
    module.to(device_config.device).load_state_dict(checkpoint.weights)
    return replace(checkpoint.state, resumed=is_resumed)
