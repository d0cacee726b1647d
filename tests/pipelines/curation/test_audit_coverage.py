"""A check that could not run, or ran on few samples, is never reported as passed."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import siftlake
from siftlake.cli.summaries import format_summary
from siftlake.curation.disagreement import compute_mask_error_cutoff
from siftlake.curation.image_quality import can_find_outliers
from siftlake.index.graph import build_neighbour_graph
from tests.support.basics import create_class_directories, create_clustered_vectors, query_value, write_file
from tests.support.clustered_lake import add_images, import_labels

LABEL_QUERY = "SELECT path AS file, label FROM samples JOIN labels ON id = sample_id"


def summarise_audit(result):
    return format_summary("audit", result, {"lake": None})


def read_report(lake):
    return Path(siftlake.report(lake).path).read_text()


def train_network(root, encoder, source):
    """A network that is requested for two label sets becomes current without a comparison with the probe."""
    lake = root / "lake"
    siftlake.ingest(lake, source, labels="folders")
    siftlake.label(lake, write_file(root / "copy.csv", siftlake.sql(lake, LABEL_QUERY).write_csv()), label_set="copy")
    siftlake.embed(lake, encoder=encoder)
    siftlake.train(lake, epochs=12, also=["copy"])
    return lake


@pytest.fixture(scope="module")
def trained_lake(tmp_path_factory, tiny_vit):
    root = tmp_path_factory.mktemp("coverage")
    return train_network(root, tiny_vit, create_class_directories(root / "photos", 20))


def test_missing_predictions_are_reported_until_predict_runs(trained_lake, lake, tmp_path):
    shutil.copytree(trained_lake, lake)
    dataset = query_value(lake, "SELECT DISTINCT dataset FROM samples")
    siftlake.ingest(lake, create_class_directories(tmp_path / "new", 30, start=100), dataset=dataset, labels="folders")
    siftlake.embed(lake)
    result = siftlake.audit(lake)
    assert "model_disagrees" not in result.issues
    assert "of 150 samples, 90 have no prediction" in result.not_run["model_disagrees"]
    assert result.unchecked["model_disagrees"] >= 90
    assert "0 model_disagrees" not in summarise_audit(result)
    assert "The model_disagrees check could not run" in summarise_audit(result)
    assert "90 have no prediction" in read_report(lake)
    siftlake.predict(lake)
    result = siftlake.audit(lake)
    assert "model_disagrees" in result.issues
    assert "no prediction" not in summarise_audit(result)


def test_a_few_missing_predictions_are_counted(trained_lake, lake, tmp_path):
    shutil.copytree(trained_lake, lake)
    dataset = query_value(lake, "SELECT DISTINCT dataset FROM samples")
    siftlake.ingest(lake, create_class_directories(tmp_path / "new", 1, start=100), dataset=dataset, labels="folders")
    siftlake.embed(lake)
    result = siftlake.audit(lake)
    assert "model_disagrees" in result.issues
    assert "3 have no prediction" in summarise_audit(result)
    assert "model_disagrees check could not run on" in read_report(lake)
    only_new = siftlake.audit(lake, where="path LIKE '%100.png'")
    assert "of 3 samples, 3 have no prediction" in only_new.not_run["model_disagrees"]


def test_confidences_below_the_cutoff_are_reported(tmp_path, tiny_vit):
    for index in range(60):
        noise = np.random.default_rng(index).integers(0, 256, (32, 32, 3), np.uint8)
        write_file(tmp_path / "photos" / f"class{index % 3}" / f"{index}.png", Image.fromarray(noise))
    result = siftlake.audit(train_network(tmp_path, tiny_vit, tmp_path / "photos"))
    assert "model_disagrees" not in result.issues
    assert "below the confidence cutoff of 0.9" in result.not_run["model_disagrees"]


def test_label_check_does_not_pass_when_most_classes_are_too_small(lake, tmp_path):
    add_images(lake, tmp_path / "photos", 150)
    import_labels(lake, {index: index for index in range(60)})
    singletons = "".join(f"{index:03}.png,class {index}\n" for index in range(60, 150))
    siftlake.label(lake, write_file(tmp_path / "rare.csv", "file,label\n" + singletons))
    result = siftlake.audit(lake)
    assert "label" not in result.issues
    assert "90 are in classes with too few distinct images" in result.not_run["label"]
    assert result.noise_rate is None


def test_checks_that_need_vectors_do_not_pass_without_them(lake, tmp_path):
    add_images(lake, tmp_path / "photos", 40)
    create_class_directories(tmp_path / "photos", 20)
    siftlake.ingest(lake, tmp_path / "photos")
    result = siftlake.audit(lake)
    assert result.unchecked["outlier"] == 60
    assert "60 have no vector" in result.not_run["outlier"]
    assert "outlier" not in result.issues


@pytest.mark.parametrize(
    ("errors", "expected"), [([0, 0, 0, 0.9], None), ([0.1, 0.3, 0.5, 0.7, 0.9], None), ([0, 0, 0, 0, 0.9], 0.15)]
)
def test_mask_cutoff_exists_only_if_a_mask_can_exceed_it(errors, expected):
    assert compute_mask_error_cutoff(np.array(errors)) == expected


@pytest.mark.parametrize(("noise", "expected"), [(0.35, True), (10, False)])
def test_outliers_cannot_be_found_among_unrelated_vectors(noise, expected):
    assert (
        can_find_outliers(build_neighbour_graph(create_clustered_vectors(60, dim=256, noise=noise)[0], 10)) == expected
    )
