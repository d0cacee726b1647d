"""Passing the training loop's losses and validation results to Lightning loggers, while it runs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from siftlake.engine.trainable_module import TrainingState


@dataclass
class _LoggingScope:
    loggers: Sequence[Any] = ()
    stage_names: list[str] = field(default_factory=list)  # of the schedules that have started


_scope: ContextVar[_LoggingScope | None] = ContextVar("logging_scope", default=None)


@contextmanager
def send_curves_to(loggers: Sequence[Any]) -> Iterator[None]:
    """Log the curves of every schedule that runs within the context to each of the Lightning `loggers`."""
    token = _scope.set(_LoggingScope(loggers))
    try:
        yield
    finally:
        _scope.reset(token)


class CurveLogger:
    """Logs one schedule, whose metrics are named `STAGE/METRIC`. A step is a percentage of the schedule."""

    def __init__(self, label: str) -> None:
        scope = _scope.get() or _LoggingScope()
        scope.stage_names.append(label)
        self.loggers = scope.loggers
        self._prefix = f"{len(scope.stage_names)}_" + re.sub(r"\W+", "_", label.lower())
        self._percentage = -1
        self._row_count = 0
        self._loss_sum, self._loss_count = 0.0, 0

    def log_step(self, state: TrainingState, loss_sum: Any, loss_count: int) -> None:
        """Log the mean loss once per percent. `loss_sum` is on the device, and restarts at each validation."""
        percentage = int(100 * state.schedule_fraction)
        if len(state.curve) > self._row_count:
            self._loss_sum, self._loss_count = 0.0, 0
            self.log_validations(state)
        if self.loggers and percentage > self._percentage and loss_count > self._loss_count:
            total = float(loss_sum)
            self._log_metrics({"loss": (total - self._loss_sum) / (loss_count - self._loss_count)}, percentage)
            self._percentage, self._loss_sum, self._loss_count = percentage, total, loss_count

    def log_validations(self, state: TrainingState) -> None:
        """Log the rows of `state.curve` that are new, including those of an interrupted earlier attempt."""
        for row in state.curve[self._row_count :]:
            percentage = round(100 * state.schedule_fraction * row["epoch"] / max(state.curve[-1]["epoch"], 1e-9))
            self._log_metrics(
                {"mean_loss" if name == "loss" else name: value for name, value in row.items()}, percentage
            )
        self._row_count = len(state.curve)

    def _log_metrics(self, metrics: dict[str, float], percentage: int) -> None:
        for logger in self.loggers:
            logger.log_metrics({f"{self._prefix}/{name}": value for name, value in metrics.items()}, percentage)
