"""No model or encoder is scored, or compared, on a group that it was fitted on."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image

import siftlake
from siftlake.errors import NotEnoughLabelsError
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.pipelines.models.exposure import find_outdated_scores
from siftlake.pipelines.models.fitted_images import SHORT_HASH_SQL, load_encoder_images, load_model_images
from tests.support.basics import create_image, query_rows, query_value, write_file
from tests.support.clustered_lake import CLASS_NAMES, add_images
from tests.support.learnable_sets import write_stripe_classes

PATIENT_COUNT, IMAGES_PER_PATIENT, LABELS_PER_PATIENT = 40, 9, 8


def open_snapshot(lake, dataset):
    opened_lake = Lake.open(lake)
    return Snapshot(opened_lake, read_runs(opened_lake), dataset)


def get_ids(lake, condition):
    return {sample_id for (sample_id,) in query_rows(lake, f"SELECT id FROM samples WHERE {condition}")}


def ingest_patients(lake, directory, patients, image_count=IMAGES_PER_PATIENT):
    """An embedding identifies its patient, and a patient's label is arbitrary, so only a leak can predict it."""
    rng = np.random.default_rng(list(directory.name.encode()))
    table = pl.DataFrame(
        [
            {
                "file": f"{rng.bytes(6).hex()}.png",
                "label": "ab"[patient % 2] if index < LABELS_PER_PATIENT else None,
                "patient_id": f"p{patient}",
            }
            for patient in patients
            for index in range(image_count)
        ]
    )
    for name in table["file"]:
        write_file(directory / name, Image.fromarray(rng.integers(0, 256, (32, 32), np.uint8)))
    siftlake.ingest(
        lake, directory, labels=write_file(directory.with_suffix(".csv"), table.write_csv()), column="label"
    )
    return table


@pytest.fixture(scope="module")
def leaky_lake_template(tmp_path_factory):
    """A model fitted on splits that ignore the patient, with vectors for a second data set's images too."""
    root = tmp_path_factory.mktemp("patients")
    lake = root / "lake"
    rng = np.random.default_rng(0)
    table = pl.concat(
        [
            ingest_patients(lake, root / "clinic", range(PATIENT_COUNT)),
            ingest_patients(lake, root / "followup", range(PATIENT_COUNT - 5, PATIENT_COUNT + 3), image_count=2),
        ]
    )
    centres = rng.normal(size=(PATIENT_COUNT + 3, 64))[table["patient_id"].str.slice(1).cast(int)]
    np.savez(root / "vectors.npz", names=table["file"].to_list(), vectors=centres + rng.normal(0, 0.5, centres.shape))
    for dataset in ("clinic", "followup"):
        siftlake.embed(lake, dataset=dataset, encoder=root / "vectors.npz")
    siftlake.split(lake, dataset="clinic", by="none", val=0.2, test=0.2)
    return lake, siftlake.train(lake, dataset="clinic", minutes=0)


@pytest.fixture
def leaky_model(leaky_lake_template, lake):
    """The result of the leaky model's training. `lake` is then split by patient."""
    shutil.copytree(leaky_lake_template[0], lake)
    siftlake.split(lake, dataset="clinic", by="patient_id")
    return leaky_lake_template[1]


def test_model_without_leak_replaces_leaky_model(lake, leaky_model):
    result = siftlake.train(lake, dataset="clinic", minutes=0)
    assert leaky_model.scores["test"].accuracy > 0.85 > result.scores["test"].accuracy
    assert (result.current, result.current_model, result.contest, result.exposed) == (True, result.model, None, 0)
    assert f"{leaky_model.model} was fitted on the group of every" in result.decision
    assert siftlake.evaluate(lake, dataset="clinic").score.accuracy == result.scores["test"].accuracy
    assert find_outdated_scores(open_snapshot(lake, "clinic")) == {leaky_model.model}


@pytest.mark.parametrize("split", ["test", "val"])
def test_evaluate_refuses_exposed_groups(lake, leaky_model, split):
    with pytest.raises(NotEnoughLabelsError, match="fitted on the group of each"):
        siftlake.evaluate(lake, model=leaky_model.model, split=split)


def test_evaluate_scores_only_unseen_patients(lake, leaky_model):
    query = """
        SELECT meta->>'patient_id' FROM samples JOIN labels ON id = sample_id
        GROUP BY 1 HAVING NOT bool_or(split = 'train')"""
    unseen_patient_count = len(query_rows(lake, query, dataset="clinic", as_of=leaky_model.run))
    result = siftlake.evaluate(lake, model=leaky_model.model, split="all")
    assert result.score.samples == LABELS_PER_PATIENT * unseen_patient_count
    assert result.fitted_on == LABELS_PER_PATIENT * (PATIENT_COUNT - unseen_patient_count)


def test_declared_splits_that_cut_through_a_group_are_not_scored(lake, tmp_path):
    add_images(lake, tmp_path / "images", 90)
    lines = [
        f"{index:03}.png,{CLASS_NAMES[index % 3]},{'train' if index < 63 else 'test'},p{index // 6}\n"
        for index in range(90)
    ]
    siftlake.label(lake, write_file(tmp_path / "t.csv", "file,label,split,patient_id\n" + "".join(lines)))
    siftlake.split(lake, by="patient_id")
    result = siftlake.train(lake, minutes=0)
    assert (result.exposed, result.scores["test"].samples) == (3, 24)
    assert siftlake.evaluate(lake).fitted_on == 3


def test_report_shows_no_score_for_leaky_model(lake, leaky_model):
    page = Path(siftlake.report(lake, dataset="clinic").path).read_text()
    held_out_count = len(get_ids(lake, "split IN ('val', 'test') AND id IN (SELECT sample_id FROM labels)"))
    assert f"{held_out_count} val and test samples are not scored: the classifier" in page
    assert "Macro F1" not in page


def test_accept_estimates_no_error_rate_from_exposed_groups(lake, leaky_model):
    result = siftlake.accept(lake, dataset="clinic", error=0.3)
    assert (result.ok, result.held_out, result.accepted) == (False, 0, 0)


def test_grouping_column_applies_to_another_dataset(lake, leaky_model):
    model = siftlake.train(lake, dataset="clinic", minutes=0).model
    fitted_patient_count = query_value(
        lake,
        f"""SELECT count(DISTINCT meta->>'patient_id') FROM samples
        WHERE split = 'train' AND (meta->>'patient_id')[2:]::INT >= {PATIENT_COUNT - 5}""",
    )
    result = siftlake.evaluate(lake, dataset="followup", model=model)
    assert fitted_patient_count > 0
    assert (result.fitted_on, result.score.samples) == (2 * fitted_patient_count, 16 - 2 * fitted_patient_count)


def test_resized_training_image_in_another_dataset_is_not_scored(lake, tmp_path, tiny_vit):
    for index in range(60):
        write_file(
            tmp_path / ("home" if index < 40 else "other") / "ab"[index % 2] / f"{index}.png", create_image(index)
        )
    siftlake.ingest(lake, tmp_path / "home", labels="folders")
    siftlake.embed(lake, encoder=tiny_vit)
    model = siftlake.train(lake, minutes=0).model
    path = query_value(lake, "SELECT min(path) FROM samples WHERE split = 'train'")
    image = Image.open(tmp_path / "home" / path)
    write_file(tmp_path / "other" / path, image.resize((2 * image.width, 2 * image.height)))
    siftlake.ingest(lake, tmp_path / "other", labels="folders")
    result = siftlake.evaluate(lake, dataset="other", model=model)
    assert (result.fitted_on, result.score.samples) == (1, 20)


@pytest.fixture(scope="module")
def pretraining_options(tiny_cnn):
    return {"backbone": tiny_cnn, "scratch": True, "size": 32, "epochs": 1, "batch": 26, "preset": "sensor"}


@pytest.fixture(scope="module")
def redrawn_lake_template(tmp_path_factory, pretraining_options):
    """The active encoder was pretrained before the splits were redrawn."""
    root = tmp_path_factory.mktemp("redrawn")
    lake = root / "lake"
    siftlake.ingest(lake, write_stripe_classes(root / "stripes", 60), labels="folders")
    paths = [path for (path,) in query_rows(lake, "SELECT path FROM samples")]
    np.savez(root / "noise.npz", names=paths, vectors=np.random.default_rng(0).normal(size=(len(paths), 16)))
    siftlake.embed(lake, encoder=root / "noise.npz")
    siftlake.split(lake, val=0.25, test=0.2)
    fitted_ids = get_ids(lake, "split = 'train'")
    run_id = siftlake.pretrain(lake, **pretraining_options).run
    siftlake.embed(lake, encoder=run_id)
    assert get_encoder_check(lake).status == "passed"
    siftlake.split(lake, redraw=True, seed=1)
    return lake, run_id, fitted_ids


@pytest.fixture
def redrawn_lake(redrawn_lake_template, lake):
    return shutil.copytree(redrawn_lake_template[0], lake)


def get_encoder_check(lake):
    return next(check for check in siftlake.validate(lake).checks if check.name.startswith("the encoder"))


def get_unexposed_ids(lake, fitted_ids, split):
    groups = dict(query_rows(lake, "SELECT id, group_id FROM samples"))
    fitted_groups = {groups[sample_id] for sample_id in fitted_ids}
    return {sample_id for sample_id in get_ids(lake, f"split = '{split}'") if groups[sample_id] not in fitted_groups}


def test_model_inherits_exposure_of_its_encoder(redrawn_lake, redrawn_lake_template):
    _, _, fitted_ids = redrawn_lake_template
    expected = {split: len(get_unexposed_ids(redrawn_lake, fitted_ids, split)) for split in ("val", "test")}
    result = siftlake.train(redrawn_lake, minutes=0)
    assert {split: score.samples for split, score in result.scores.items()} == expected
    assert result.exposed == len(get_ids(redrawn_lake, "split IN ('val', 'test')")) - sum(expected.values()) > 0
    assert siftlake.evaluate(redrawn_lake).score.samples == expected["test"]
    assert siftlake.outlook(redrawn_lake).held_out == expected["val"]


def test_leaky_encoder_fails_validation_until_it_is_replaced(redrawn_lake, pretraining_options):
    assert get_encoder_check(redrawn_lake).status == "failed"
    trial = siftlake.pretrain(redrawn_lake, **pretraining_options).trials["stripes"]
    assert (trial.proof, trial.activated, trial.replaces_leaky_encoder) == (None, True, True)
    assert trial.exposed > 0
    assert get_encoder_check(redrawn_lake).status == "passed"


def test_continued_pretraining_inherits_exposure(redrawn_lake, redrawn_lake_template, pretraining_options):
    options = pretraining_options | {"backbone": redrawn_lake_template[1], "scratch": False}
    result = siftlake.pretrain(redrawn_lake, **options)
    assert not result.trials["stripes"].activated
    siftlake.embed(redrawn_lake, encoder=result.run)
    assert get_encoder_check(redrawn_lake).status == "failed"


def test_exported_encoder_is_recognised(redrawn_lake, redrawn_lake_template, tmp_path):
    _, run_id, fitted_ids = redrawn_lake_template
    siftlake.export(redrawn_lake, tmp_path / "exported", format="timm", encoder=run_id)
    images = load_encoder_images(open_snapshot(redrawn_lake, "stripes"), str(tmp_path / "exported"))
    assert len(images) == len(fitted_ids)


def extract_released_lake(directory, version):
    with tarfile.open(Path(__file__).parents[2] / "lake" / "released" / f"format-{version}.tar.xz") as archive:
        archive.extractall(directory, filter="data")


@pytest.mark.parametrize(
    ("version", "command", "load_images"),
    [(1, "train", load_model_images), (2, "train", load_model_images), (3, "pretrain", load_encoder_images)],
)
def test_images_are_derived_for_runs_of_older_releases(lake, tmp_path, version, command, load_images):
    extract_released_lake(tmp_path, version)
    run = next(run for run in siftlake.history(lake).runs if run.verb == command)
    images = load_images(open_snapshot(lake, run.dataset), run.id)
    assert len(images) == (run.outcome["trained_on"] if command == "train" else run.outcome["learned"]["images"])
    query = f"SELECT {SHORT_HASH_SQL} FROM samples WHERE split = 'train'"
    assert set(images["short_hash"]) <= set(siftlake.sql(lake, query, as_of=run.id).to_series())
