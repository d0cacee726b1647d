"""The images that a model, an encoder or an image generator was fitted on, including those of its initial weights.

An image list is a frame with FITTED_SCHEMA. If a run stored none, it is derived from the lake as of that run.
"""

import filecmp
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import polars as pl

from siftlake.errors import SiftlakeError
from siftlake.lake.runs import RunRecord, find_run, read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS, build_selection_filter, load_samples
from siftlake.pipelines.models.base import SHORT_HASH
from siftlake.pipelines.models.loading import list_imports

FITTED_SCHEMA = pl.Schema({"dataset": pl.String, "short_hash": pl.Int64})
SHORT_HASH_SQL = "('0x' || left(content_hash, 15))::BIGINT"
WEIGHTS_FILE = "model.safetensors"


def list_images(dataset: str | None, samples: pl.DataFrame) -> pl.DataFrame:
    """Return the image list of `samples`, which belong to `dataset` and have a `content_hash`."""
    return samples.select(SHORT_HASH.alias("short_hash")).with_columns(dataset=pl.lit(dataset, pl.String))


def merge_images(image_lists: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Return the concatenation of `image_lists`, which may be empty."""
    return pl.concat([FITTED_SCHEMA.to_frame(), *(images.select(FITTED_SCHEMA.names()) for images in image_lists)])


def load_model_images(snapshot: Snapshot, model_id: str) -> pl.DataFrame:
    """Return the training images of a stored model, with those of its encoder and of the generators of its fills.

    The list is empty for an imported model, whose training data is unknown.
    """
    if list_imports(snapshot.runs, model_id):
        return merge_images([])
    record = find_run(snapshot.runs, model_id)
    images = _load_stored_images(snapshot, record.id, [str(record.dataset)])
    if images is None:
        samples = _load_training_split(snapshot, record, str(record.dataset))
        images = list_images(record.dataset, samples.filter(pl.col("label").is_not_null(), ~pl.col("withheld")))
    encoder = snapshot.query_value("SELECT encoder FROM _stored_models WHERE run = ?", model_id)
    return merge_images([images, load_encoder_images(snapshot, encoder), load_generator_images(snapshot, images)])


def load_encoder_images(snapshot: Snapshot, encoder: str) -> pl.DataFrame:
    """Return the images that `encoder` (a key, a `pretrain` run or a directory) was pretrained on.

    The list is empty unless its weights come from a run of this lake.
    """
    records = _find_pretrain_runs(snapshot, encoder)
    return merge_images(_load_pretraining_images(snapshot, record) for record in records)


def load_generator_images(snapshot: Snapshot, images: pl.DataFrame) -> pl.DataFrame:
    """Return, for the generated images among `images`, every real image that their generator could be fitted on."""
    if not any("fills" in record.outputs for record in snapshot.runs):
        return merge_images([])
    query = f"""
        SELECT DISTINCT f.run FROM _stored_fills f JOIN _stored_samples s ON s.id = sample_id
        WHERE {SHORT_HASH_SQL} IN (SELECT short_hash FROM images)"""
    run_ids = set(snapshot.query_frame(query, images=images)["run"])
    records = [record for record in snapshot.runs if record.id in run_ids and record.finished_at]
    if not records:
        return merge_images([])
    training_images = [
        list_images(record.dataset, _load_training_split(snapshot, record, str(record.dataset))) for record in records
    ]
    query = f"""
        SELECT dataset, {SHORT_HASH_SQL} AS short_hash FROM _stored_samples
        WHERE id IN (SELECT unnest(sources) FROM _stored_fills WHERE run IN ? AND sample_id IS NOT NULL)"""
    source_images = snapshot.query_frame(query, [record.id for record in records])
    return merge_images([*training_images, source_images])


def store_encoder_images(run: Run, samples: pl.DataFrame) -> None:
    """Record the `samples` of a `pretrain` run, as a row of `model_cards` that no row of `models` refers to."""
    run.write("model_cards", samples.select(seen=SHORT_HASH.implode()))


def _find_pretrain_runs(snapshot: Snapshot, encoder: str) -> list[RunRecord]:
    """Return the runs that produced `encoder`, which may be an exported copy of a run's weights.

    Undone runs are included, because their weights remain loadable.
    """
    records = [record for record in snapshot.runs if record.verb == "pretrain" and record.outcome.get("folder")]
    if not records:
        return []
    keys = {encoder, *snapshot.query_frame("SELECT encoder FROM _stored_encoders WHERE model = ?", encoder)["encoder"]}

    def has_same_weights(record: RunRecord) -> bool:
        with suppress(OSError):
            stored_path = snapshot.lake.root / record.outcome["folder"] / WEIGHTS_FILE
            return filecmp.cmp(Path(encoder) / WEIGHTS_FILE, stored_path, shallow=False)
        return False

    return [
        record
        for record in records
        if record.id == encoder or record.outcome["encoder"] in keys or has_same_weights(record)
    ]


def _load_pretraining_images(snapshot: Snapshot, record: RunRecord) -> pl.DataFrame:
    """Return the run's own images, then those of the earlier runs whose weights it started from."""
    datasets = record.settings["datasets"]
    images = _load_stored_images(snapshot, record.id, datasets)
    if images is None:
        images = merge_images(list_images(name, _load_training_split(snapshot, record, name)) for name in datasets)
    parents = [] if record.settings["scratch"] else _find_pretrain_runs(snapshot, record.settings["backbone"])
    earlier_parents = [parent for parent in parents if parent.started_at < record.started_at]
    return merge_images([images, *(_load_pretraining_images(snapshot, parent) for parent in earlier_parents)])


def _load_stored_images(snapshot: Snapshot, run_id: str, datasets: list[str]) -> pl.DataFrame | None:
    hashes = snapshot.query_frame("SELECT unnest(seen) AS short_hash FROM _stored_model_cards WHERE run = ?", run_id)
    return None if hashes.is_empty() else merge_images(hashes.with_columns(dataset=pl.lit(name)) for name in datasets)


def _load_training_split(snapshot: Snapshot, record: RunRecord, dataset: str) -> pl.DataFrame:
    """Return the real, trainable samples that the run's settings selected, as of that run."""
    run_snapshot = Snapshot(snapshot.lake, read_runs(snapshot.lake, as_of=record.id), dataset)
    samples = load_samples(run_snapshot, record.settings["label_set"])
    held_out_groups = samples.filter(pl.col("split").is_in(HOLDOUT_SPLITS))["group_id"]
    if samples.filter(split="train")["group_id"].is_in(held_out_groups.implode()).any():
        # Only a group that crosses splits can contain a duplicate of a held-out image.
        from siftlake.pipelines.datasets.duplicate_graph import load_duplicate_graph

        samples, graph = load_duplicate_graph(run_snapshot, samples)
        samples = samples.filter(~graph.find_leaks(samples["split"]))
    samples = samples.filter(split="train")
    if domain := record.settings.get("domain"):
        domain_ids = run_snapshot.query_frame("SELECT id FROM _present WHERE domain = ?", domain)
        samples = samples.join(domain_ids, on="id", how="semi")
    with suppress(SiftlakeError):  # a `where` that can no longer be evaluated counts as selecting every sample
        samples = samples.filter(build_selection_filter(run_snapshot, record.settings.get("where")))
    return samples
