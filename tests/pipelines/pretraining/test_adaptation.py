"""The default `pretrain`: adapting the active encoder, and using the result in other commands."""

import shutil

import numpy as np
import pytest
from PIL import Image

import siftlake
from siftlake import SiftlakeError, defaults
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.pipelines.training.config import get_trainable_encoder
from siftlake.ssl.encoders import load_encoder
from siftlake.training.adapter_fitting import DEFAULT_WEIGHTS
from siftlake.training.planning import pretraining_plan
from siftlake.training.runtime import create_onnx_session
from tests.support.basics import query_rows, query_value
from tests.support.learnable_sets import write_stripe_classes


@pytest.fixture(scope="module", autouse=True)
def _use_tiny_network(tiny_cnn):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(defaults, "BACKBONE", str(tiny_cnn))
        monkeypatch.setattr(pretraining_plan, "MIN_USEFUL_EPOCHS", 10**7)
        yield


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, tiny_vit, _use_tiny_network):
    """The root of a lake and its images, and the result of a default run that had no time to train."""
    root = tmp_path_factory.mktemp("adapted")
    siftlake.ingest(root / "lake", write_stripe_classes(root / "stripes", 60), labels="folders")
    siftlake.embed(root / "lake", encoder=shutil.copytree(tiny_vit, root / "base"))
    siftlake.split(root / "lake", val=0.25)
    return root, siftlake.pretrain(root / "lake", size=48)


def test_adapted_encoder_beats_its_base_without_training(adapted):
    root, result = adapted
    trial = result.trials["stripes"]
    assert trial.activated
    assert trial.proof.after.few_label > max(0.9, trial.proof.before.few_label)
    assert (result.learned.epochs, result.adapter.uses_trained_network) == (0, False)
    assert result.learned.required_minutes > defaults.MINUTES
    assert result.adapter.images == query_value(root / "lake", "SELECT count(*) FROM samples WHERE split = 'train'")
    assert query_value(root / "lake", "SELECT count(*) FROM embeddings") == 120


def test_every_inference_path_gives_the_stored_vectors(adapted, tmp_path):
    root, result = adapted
    query = "SELECT uri, vector FROM embeddings JOIN samples ON id = sample_id ORDER BY path"
    uris, stored_vectors = zip(*query_rows(root / "lake", query), strict=True)
    images = [np.asarray(Image.open(uri).convert("RGB")) for uri in uris]
    engine = load_encoder(str(root / "lake" / result.folder), "cpu")
    assert engine.spec.key == result.encoder
    vectors = np.stack(list(engine.embed(images, "fp32")))
    assert (vectors * stored_vectors).sum(axis=1).min() > 0.98

    map_vectors, feature_maps = zip(*engine.compute_feature_maps(images[:20], "fp32"), strict=True)
    np.testing.assert_allclose(map_vectors, vectors[:20], atol=1e-3)
    np.testing.assert_array_equal(feature_maps[19], next(engine.base.compute_feature_maps(images[19:20], "fp32"))[1])

    siftlake.export(root / "lake", tmp_path / "onnx", format="onnx", encoder=result.run)
    (onnx_vectors,) = create_onnx_session(tmp_path / "onnx/model.onnx").run(None, {"images": np.stack(images[:5])})
    np.testing.assert_allclose(onnx_vectors, vectors[:5], atol=5e-3)


def test_new_images_are_searched_and_predicted_after_the_lake_moves(adapted, lake, tmp_path):
    shutil.copytree(adapted[0] / "lake", lake)
    new_directory = write_stripe_classes(tmp_path / "new", 3, start=100)
    assert siftlake.search(lake, new_directory / "down/100.png", n=1).matches[0].path.startswith("down/")
    siftlake.train(lake, minutes=0)
    predictions = siftlake.predict(lake, new_directory).predictions
    assert [prediction.label for prediction in predictions] == ["across"] * 3 + ["down"] * 3


@pytest.mark.long
def test_second_run_and_fine_tuning_start_from_the_base(adapted, lake):
    root, first_result = adapted
    shutil.copytree(root / "lake", lake)
    opened_lake = Lake.open(lake)
    assert get_trainable_encoder(Snapshot(opened_lake, read_runs(opened_lake), "stripes")) == str(root / "base")
    result = siftlake.pretrain(lake, size=32, method="swav", epochs=1, label_set="none yet")
    assert (result.learned.epochs, result.adapter.uses_trained_network) == (1, True)
    assert result.adapter.base_encoder == str(root / "base")
    assert result.encoder != first_result.encoder


@pytest.mark.parametrize("preset", ["photo", "overhead"])
def test_without_labels_the_preset_sets_the_weights_and_no_training_is_proposed(adapted, lake, preset):
    shutil.copytree(adapted[0] / "lake", lake)
    result = siftlake.pretrain(lake, size=32, preset=preset, label_set="none yet")
    assert (result.adapter.weights, result.learned.required_minutes) == (DEFAULT_WEIGHTS[preset], None)
    assert siftlake.embed(lake, encoder=result.run).embedded == 120 - result.adapter.images


def test_changed_or_missing_base_encoder_is_rejected(adapted, tmp_path, tiny_cnn):
    root, result = adapted
    directory = shutil.copytree(root / "lake" / result.folder, tmp_path / "encoder")
    config_path = directory / "adapter.json"
    config_path.write_text(config_path.read_text().replace(str(root / "base"), str(tiny_cnn)))
    with pytest.raises(SiftlakeError, match="have changed since it was adapted"):
        load_encoder(str(directory), "cpu")
    config_path.write_text(config_path.read_text().replace(str(tiny_cnn), str(tmp_path / "absent")))
    with pytest.raises(SiftlakeError, match="needs its base encoder"):
        load_encoder(str(directory), "cpu")
