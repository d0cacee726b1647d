"""The TensorBoard and MLflow loggers that `train` and `pretrain` write their curves to, when asked."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from siftlake.commands.shared import TrainingOptions
from siftlake.errors import SiftlakeError, get_first_line
from siftlake.lake.writing import Run

REQUIRED_MODULES = {"tensorboard": ("tensorboardX", "tensorboard"), "mlflow": ("mlflow",)}  # any one for each option


def check_logger_options(options: TrainingOptions) -> None:
    """Raise SiftlakeError if a requested logger's library is not installed."""
    for option, module_names in REQUIRED_MODULES.items():
        if getattr(options, option) and not any(map(find_spec, module_names)):
            raise SiftlakeError(f"--{option} needs {module_names[0]}. Install Siftlake with its `tracking` extra.")


@contextmanager
def log_training_curves(run: Run, options: TrainingOptions, settings: Mapping[str, Any]) -> Iterator[None]:
    """Log `settings`, and the curves of the training within the context, under the id of `run`."""
    if not (options.tensorboard or options.mlflow):
        yield
        return
    from siftlake.engine.curve_logging import send_curves_to

    try:
        loggers = _create_loggers(run, options)
        for logger in loggers:
            logger.log_hyperparams({name: str(value) for name, value in settings.items() if name != "where"})
    except Exception as error:  # file systems, MLflow and its HTTP client raise different exception types
        raise SiftlakeError(
            f"Could not start logging: {get_first_line(error)}. Check --tensorboard and --mlflow."
        ) from error
    guarded_loggers = [_GuardedLogger(logger) for logger in loggers]
    status = "failed"
    try:
        with send_curves_to(guarded_loggers):
            yield
        status = "success"
    finally:
        for logger in guarded_loggers:
            logger.call("finalize", status)


class _GuardedLogger:
    """Stops logging at the first failure, so that an outage of the server does not end the training."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        self.call("log_metrics", metrics, step)

    def call(self, method_name: str, *arguments: Any) -> None:
        try:
            if self._logger is not None:
                getattr(self._logger, method_name)(*arguments)
        except Exception as error:
            logging.getLogger(__name__).warning("The training curves are incomplete: %s", get_first_line(error))
            self._logger = None


def _create_loggers(run: Run, options: TrainingOptions) -> list[Any]:
    loggers: list[Any] = []
    if options.tensorboard:
        from lightning.fabric.loggers.tensorboard import TensorBoardLogger

        directory = Path(options.tensorboard).expanduser()
        (directory / run.record.id).mkdir(parents=True, exist_ok=True)  # the logger would fail only at its first value
        loggers.append(TensorBoardLogger(directory, name=run.record.id, version="", default_hp_metric=False))
    if options.mlflow:
        from lightning.pytorch.loggers.mlflow import MLFlowLogger

        loggers.append(MLFlowLogger(run.record.dataset or "siftlake", run.record.id, options.mlflow))
    return loggers
