"""Reading and writing the checkpoint from which an interrupted training run resumes."""

import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch

from siftlake.cache_files import write_atomically
from siftlake.engine.trainable_module import TrainingState


class Checkpoint(NamedTuple):
    weights: dict[str, torch.Tensor]
    step_state: dict[str, Any]  # of the optimiser and the loss scaler; empty once training has finished
    averaged_weights: list[torch.Tensor]  # empty without averaging, and once training has finished
    best_weights: dict[str, torch.Tensor]  # empty until a validation returns a score
    state: TrainingState


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` to `path` atomically."""
    with write_atomically(path) as file:
        try:
            torch.save(checkpoint._asdict() | {"state": vars(checkpoint.state)}, file)
        except RuntimeError as error:  # `torch.save` wraps the OSError of a full disk in a RuntimeError
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def load_checkpoint(path: Path) -> Checkpoint | None:
    """Read the checkpoint at `path`, or return None if it is missing, corrupt or in another release's format.

    Only tensors and primitive values are unpickled.
    """
    try:
        contents = torch.load(path, "cpu", weights_only=True)
        return Checkpoint(**contents | {"state": TrainingState(**contents["state"])})
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, KeyError, TypeError):
        return None
