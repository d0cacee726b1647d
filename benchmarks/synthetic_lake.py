"""Large lakes whose rows are written directly, in seconds, for timing the commands that only read them.

No image file exists. The other columns have the lengths and the entropy of real ones.
"""

import hashlib
import json
import secrets
import time
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
from deltalake.transaction import AddAction, RemoveAction

import siftlake
from benchmarks.million import add_commits
from siftlake.arrays import normalise_vectors
from siftlake.lake.runs import RUN_ROW_SCHEMA
from siftlake.lake.schema import SHARED_TABLES, conform_rows
from siftlake.lake.store import Lake
from siftlake.lake.writing import RunOutcome, begin_run
from siftlake.pipelines.datasets.duplicate_graph import NEIGHBOUR_COUNT
from siftlake.pipelines.datasets.embedding_store import COMMIT_VECTORS
from tests.support.basics import create_image, encode_image

DATASET, ENCODER = "images", "synthetic"
CLASS_COUNT, DIMENSION_COUNT, LATENT_DIMENSION_COUNT = 10, 384, 48
ROWS_PER_FILE = 125_000  # about what compaction leaves in a file
REAL_COMMIT_COUNT = 150  # enough to fill a table's log to the length at which it is truncated


def write_lake(path: Path, sample_count: int) -> None:
    """Write an embedded, split and audited data set. A tenth of it has labels, and 1,000 samples are queued."""
    lake, rng = Lake.open(path, allow_missing=True), np.random.default_rng(0)
    samples = _create_samples(rng, sample_count, source=str(path.parent / DATASET))
    labelled = samples.sample(fraction=0.1, seed=0).with_columns(source=pl.lit("table"), origin=pl.lit("labels.csv"))
    picks = samples.join(labelled, on="id", how="anti").sample(1000, seed=0)
    issues = labelled.sample(fraction=0.05, seed=0).with_columns(kind=pl.lit("label"), score=0.9, status=pl.lit("open"))

    def write_run(verb: str, **tables: pl.DataFrame | Iterable[pl.DataFrame]) -> None:
        with begin_run(lake, verb, DATASET, {"source": samples["source"][0]}, ()) as run:
            for table, rows in tables.items():
                batches = iter(rows.iter_slices(ROWS_PER_FILE) if isinstance(rows, pl.DataFrame) else rows)
                run.write(table, next(batches))
                if table in SHARED_TABLES:  # the large ones, whose layout does not affect the timed commands
                    columns = {"run": pl.lit(run.record.id), "written_at": datetime.now(UTC)}
                    files = (batch.with_columns(**columns) for batch in batches)
                    run.written_row_counts[table] += _commit_files(lake, table, files)
                for batch in batches:
                    run.write(table, batch)
            run.finish(RunOutcome())

    write_run("ingest", **dict.fromkeys(("thumbnails", "contents", "locations", "samples"), samples))
    encoders = pl.DataFrame({"dataset": DATASET, "encoder": ENCODER, "dim": DIMENSION_COUNT})
    write_run("embed", vectors=_create_vectors(rng, samples), encoders=encoders)
    write_run(
        "label", labels=labelled, meta=labelled.with_columns(patch=pl.format('{{"site": {}}}', pl.col("bytes") % 4))
    )
    write_run("split", groups=samples, splits=samples)
    write_run("audit", issues=issues)
    write_run("select", picks=picks.with_columns(round=1, rank=pl.int_range(pl.len()), reason=pl.lit("uncertain")))


def write_empty_graph(path: Path, version: str) -> None:
    """Cache a neighbour graph without duplicates for the release `version`, which would take minutes to build one."""
    hashes = siftlake.sql(path, "SELECT content_hash FROM samples ORDER BY 1").to_series()
    no_links = np.zeros(0, np.int64)
    np.savez(
        path / "cache" / f"graph-{hashlib.sha256(DATASET.encode()).hexdigest()[:16]}.npz",
        rows=np.zeros((len(hashes), NEIGHBOUR_COUNT), np.int32),
        similarity=np.zeros((len(hashes), NEIGHBOUR_COUNT), np.float32),
        first=no_links,
        second=no_links,
        gap=no_links.astype(np.float32),
        digest=hashlib.sha256(f"{version} {ENCODER} {hashes.str.join().item()}".encode()).hexdigest(),
    )


def add_commits_in_bulk(path: Path, count: int) -> None:
    """Leave what `million.add_commits` leaves: the runs, and two replaced files for each, with their tombstones."""
    lake, bulk_count = Lake.open(path), count - REAL_COMMIT_COUNT
    sample, label = siftlake.sql(path, "SELECT sample_id, label FROM labels ORDER BY 1").row(0)
    siftlake.annotate(path, "first", labels={sample: label})
    template = siftlake.history(path).runs[-1]
    records = [
        replace(template, id=f"annotate-{secrets.token_hex(5)}", finished_at=datetime.now(UTC))
        for _ in range(bulk_count)
    ]
    runs = pl.DataFrame([record.row for record in records], RUN_ROW_SCHEMA, orient="row")
    runs = runs.with_columns(run="id", written_at="finished_at")
    labels = siftlake.sql(path, "FROM labels").sample(bulk_count, with_replacement=True, seed=0)
    for table, rows in (("labels", labels.with_columns(runs.select("run", "written_at"))), ("runs", runs)):
        lake.append(table, rows)
        _add_replaced_files(lake, table, bulk_count)
    add_commits(path, REAL_COMMIT_COUNT)


def _add_replaced_files(lake: Lake, table: str, count: int) -> None:
    """Add `count` empty files and their tombstones to `table`. Nothing reads a file that compaction has replaced."""
    names = [f"part-{secrets.token_hex(20)}.snappy.parquet" for _ in range(count)]
    for name in names:
        (lake.tables_directory / table / name).touch()
    delta, now = lake.load_table(table), int(1000 * time.time())
    delta.create_write_transaction([RemoveAction(name, False, now) for name in names], "append", delta.schema())


def _commit_files(lake: Lake, table: str, files: Iterable[pl.DataFrame]) -> int:
    """Add each of `files` to an existing table in one commit, and return their row count."""
    actions, row_count = [], 0
    for rows in files:
        path = lake.tables_directory / table / f"part-{secrets.token_hex(20)}.snappy.parquet"
        conform_rows(table, rows).write_parquet(path, compression="snappy", row_group_size=8192)
        statistics = json.dumps({"numRecords": len(rows)})
        actions.append(AddAction(path.name, path.stat().st_size, {}, int(1000 * time.time()), True, statistics))
        row_count += len(rows)
    delta = lake.load_table(table)
    delta.create_write_transaction(actions, "append", delta.schema())
    return row_count


def _create_samples(rng: np.random.Generator, count: int, source: str) -> pl.DataFrame:
    """Return the columns of every table with a row for each sample."""

    def create_hashes() -> pl.Series:
        return pl.Series(np.frombuffer(rng.bytes(32 * count).hex().encode(), "S64")).cast(pl.String)

    index = pl.int_range(pl.len())
    path = pl.format("{}/{}.jpg", (index // 1000).cast(pl.String).str.zfill(3), index.cast(pl.String).str.zfill(6))
    samples = pl.DataFrame(
        {
            "id": "s" + create_hashes().str.head(19),
            "content_hash": create_hashes(),
            "pixel_hash": create_hashes(),
            "bytes": rng.integers(800, 1200, count),
            "stamp": time.time_ns() + rng.integers(10**5, size=count).cumsum(),
            "label": rng.integers(CLASS_COUNT, size=count),
            "split": pl.Series(["train", "val", "test"]).gather(rng.choice(3, count, p=[0.7, 0.15, 0.15])),
            **{name: rng.random(count) for name in ("brightness", "highlight", "sharpness")},
        }
    )
    return samples.with_columns(
        **dict.fromkeys(("sample_id", "group_id"), "id"),
        **dict.fromkeys(("gone", "synthetic", "declared"), False),
        **dict.fromkeys(("width", "height"), 32),
        file_hash="content_hash",
        dataset=pl.lit(DATASET),
        label_set=pl.lit("default"),
        source=pl.lit(source),
        path=path,
        origin=f"{source}/" + path,
        jpeg=pl.lit(encode_image(create_image(0, size=(32, 32)), "JPEG")),
    )


def _create_vectors(rng: np.random.Generator, samples: pl.DataFrame) -> Iterable[pl.DataFrame]:
    """Yield the rows of the `vectors` table: a Gaussian for each class, in a random subspace."""
    centres = 0.4 * rng.standard_normal((CLASS_COUNT, LATENT_DIMENSION_COUNT), np.float32)
    basis = rng.standard_normal((LATENT_DIMENSION_COUNT, DIMENSION_COUNT), np.float32)
    for batch in samples.iter_slices(COMMIT_VECTORS):
        latent = centres[batch["label"]] + rng.standard_normal((len(batch), LATENT_DIMENSION_COUNT), np.float32)
        vectors = pl.Series(normalise_vectors(latent @ basis))
        yield batch.select("content_hash", encoder=pl.lit(ENCODER), vector=vectors)
