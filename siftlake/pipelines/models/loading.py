"""Finding and loading the models that a lake stores."""

from siftlake.devices import check_device_name
from siftlake.errors import SiftlakeError, format_names
from siftlake.lake.runs import RunRecord, read_runs
from siftlake.lake.snapshot import Snapshot, list_datasets, resolve_dataset
from siftlake.lake.store import Lake, LakeLike
from siftlake.pipelines.datasets.dataset_scope import select_sample_ids
from siftlake.pipelines.models.architectures import get_architecture
from siftlake.pipelines.models.base import Model
from siftlake.pipelines.models.probe_model import PROBE
from siftlake.tasks import get_task_spec

IMPORT_VERB = "import_predictions"
# The oldest lake formats have no `model_cards` row, so the encoder's name comes from the `encoders` table.
_MODEL_ROW = """
    SELECT m.*, c.* EXCLUDE (run, written_at, seq, source), coalesce(c.source, e.source) AS source
    FROM _models m LEFT JOIN _model_cards c USING (run)
    LEFT JOIN (SELECT encoder, arg_max(model, written_at) AS source FROM _stored_encoders GROUP BY 1) e
    USING (encoder) WHERE m.run IN (SELECT run FROM _all_models WHERE id = ?)"""


def open_model_dataset(
    lake: LakeLike, dataset: str | None, model_id: str | None, where: str | None, as_of: str | None = None
) -> Snapshot:
    """Return a snapshot of `dataset`; by default of the one that `model_id` was trained on, or of the only one.

    Also evaluates `where`, so that an invalid condition fails before anything is written. With `as_of`, the snapshot
    shows the lake just after that run.
    """
    opened_lake = Lake.open(lake)
    runs = read_runs(opened_lake, as_of)
    snapshot = Snapshot(opened_lake, runs, resolve_dataset(runs, dataset or _get_model_dataset(runs, model_id)))
    if where is not None:
        select_sample_ids(snapshot, where)
    return snapshot


def get_current_model_ids(snapshot: Snapshot, label_set: str) -> dict[str, str]:
    """Return the id of the data set's current model for `label_set`, by task."""
    models = snapshot.query_frame("SELECT task, id FROM models WHERE current AND label_set = ?", label_set)
    return dict(models.iter_rows())


def find_model(snapshot: Snapshot, model_id: str | None, task: str | None, label_set: str, device: str) -> Model:
    """Return the model `model_id` of any data set, or by default the snapshot's current one for `task` and `label_set`.

    `task` may be None if that is unambiguous. The weights are loaded onto `device` on first use.
    """
    check_device_name(device)
    if task is not None:
        get_task_spec(task)
    if model_id is None:
        model_id = _require_current_model_id(snapshot, task, label_set)
    rows = Snapshot(snapshot.lake, snapshot.runs).query_frame(_MODEL_ROW, model_id)
    if rows.is_empty():
        raise SiftlakeError(f'This lake has no model {model_id!r}. `siftlake sql "FROM models"` lists them.')
    row = rows.row(0, named=True)
    if task not in (None, row["task"]):
        raise SiftlakeError(f"The task of {model_id} is {row['task']}. Leave out --task.")
    architecture = row["architecture"] or PROBE
    model_class = get_architecture(architecture).model_class
    return model_class(
        lake=snapshot.lake,
        id=model_id,
        dataset=row["dataset"],
        architecture=architecture,
        device=device,
        **model_class.parse_columns(row),
    )


def list_imports(runs: list[RunRecord], model_id: str | None) -> list[RunRecord]:
    """Return the `done` runs that imported predictions under the name `model_id`, oldest first."""
    return [
        record
        for record in runs
        if record.verb == IMPORT_VERB and record.status == "done" and record.settings["model"] == model_id
    ]


def _get_model_dataset(runs: list[RunRecord], model_id: str | None) -> str | None:
    records = list_imports(runs, model_id) or [record for record in runs if record.id == model_id]
    return records[-1].dataset if records and records[-1].dataset in list_datasets(runs) else None


def _require_current_model_id(snapshot: Snapshot, task: str | None, label_set: str) -> str:
    model_ids = {
        model_task: model_id
        for model_task, model_id in get_current_model_ids(snapshot, label_set).items()
        if task in (None, model_task)
    }
    if not model_ids:
        description = f"{task} model" if task else "model"
        raise SiftlakeError(
            f"{snapshot.dataset!r} has no {description} for the label set {label_set!r}. "
            "Run `siftlake train` or `siftlake import-predictions`, or pass --model with another data set's."
        )
    if len(model_ids) > 1:
        raise SiftlakeError(f"There are models for {format_names(sorted(model_ids))}. Pass --task.")
    return next(iter(model_ids.values()))
