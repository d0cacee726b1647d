"""The models whose stored predictions `audit` and `clean` compare with the ground truth."""

from dataclasses import dataclass, replace

from siftlake.errors import SiftlakeError
from siftlake.lake.queries import load_current_networks
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.pipelines.models.base import Model
from siftlake.tasks import TAG, TASK_SPECS


@dataclass(frozen=True)
class ComparedModels:
    """Both dicts are keyed by task."""

    object_models: dict[str, Model]  # an imported or named detector or segmenter, for the issues of single objects
    sample_models: dict[str, Model]  # the others, and any instance segmenter, for `model_disagrees`


def find_compared_models(snapshot: Snapshot, label_set: str, model_id: str | None) -> ComparedModels:
    """Return the current networks and imported models, with `model_id` in place of the one for its task."""
    model_ids = [*load_current_networks(snapshot, label_set)["id"], *filter(None, [model_id])]
    compared = ComparedModels({}, {})
    if not model_ids:
        return compared
    from siftlake.pipelines.models.loading import find_model
    from siftlake.pipelines.models.probe_model import PROBE

    models = [find_model(snapshot, name, None, label_set, "cpu") for name in model_ids]
    if model_id and (models[-1].architecture == PROBE or models[-1].config.task == TAG):
        raise SiftlakeError(f"{model_id} is a linear probe or a tagger, which the label checks cover. Omit --model.")
    models = [model for model in models if model.config.task != TAG]
    for task, model in {TASK_SPECS[model.config.task].annotation_task: model for model in models}.items():
        checks_objects = TASK_SPECS[task].is_spatial and (model.id == model_id or not model.has_weights)
        task_model = replace(model, config=replace(model.config, task=task))  # an instance segmenter is a detector too
        (compared.object_models if checks_objects else compared.sample_models)[task] = task_model
    for model in models:
        if TASK_SPECS[model.config.task].has_outlines:
            compared.sample_models[model.config.task] = model
    return compared


def get_prediction_state(lake: Lake, dataset: str, label_set: str) -> dict[str, list[str]]:
    """Return settings that change with those models and their predictions, so that a stale result is not reused."""
    history = read_runs(lake)
    run_ids = [
        run.id
        for run in history
        if run.status == "done" and run.dataset == dataset
        if run.outcome.get("architecture", "probe") != "probe" or (run.verb != "train" and "outputs" in run.outputs)
    ]
    network_ids = sorted(load_current_networks(Snapshot(lake, history, dataset), label_set)["id"]) if run_ids else []
    return {"predictions": run_ids, "current_networks": network_ids}
