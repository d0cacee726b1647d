"""Classifiers: the choice between probe and network, the current model, and evaluating and predicting with it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.training import runtime
from tests.support.basics import query_rows, query_value, write_file
from tests.support.learnable_sets import write_stripe_classes


@pytest.fixture(scope="module")
def attentionless_vit(save_model):
    """A ViT with suppressed attention: its class token is uninformative, but its patch tokens are not."""
    from safetensors.torch import load_file, save_file

    directory = save_model("vit_tiny_patch16_224", img_size=32, patch_size=8, depth=2, embed_dim=96)
    weights = load_file(directory / "model.safetensors")
    save_file(
        {name: tensor * (1e-3 if "attn.proj" in name else 1) for name, tensor in weights.items()},
        directory / "model.safetensors",
    )
    return directory


@pytest.fixture(scope="module")
def fine_tuned_template(tmp_path_factory, attentionless_vit):
    root = tmp_path_factory.mktemp("fine_tuned")
    siftlake.ingest(root / "lake", write_stripe_classes(root / "stripes", 100), labels="folders")
    siftlake.split(root / "lake", val=0.25, test=0.15)
    siftlake.embed(root / "lake", encoder=attentionless_vit, precision="fp32")
    return root, siftlake.train(root / "lake", epochs=10)


@pytest.fixture
def fine_tuned_lake(fine_tuned_template, lake):
    return shutil.copytree(fine_tuned_template[0] / "lake", lake)


def test_network_is_selected_when_probe_fails(fine_tuned_template):
    root, result = fine_tuned_template
    probe, head, *_ = result.stages
    assert (result.architecture, probe.name, head.name) == ("light", "a linear probe", "every layer")
    assert probe.val < 0.8 < head.val
    assert result.scores["test"].accuracy > 0.9
    assert query_value(root / "lake", "SELECT count(*) FROM predictions") == 200
    config, data_versions, uri = query_rows(root / "lake", "SELECT card, data_versions, folder FROM models")[0]
    assert json.loads(config)["tile"] == [32, 32]
    assert {"samples", "labels", "splits"} <= json.loads(data_versions).keys()
    assert uri.startswith(str(root / "lake" / "models"))
    assert siftlake.train(root / "lake", epochs=10).scores == result.scores


def test_worse_model_becomes_current_only_with_force(fine_tuned_lake, fine_tuned_template):
    network_id = fine_tuned_template[1].model
    probe = siftlake.train(fine_tuned_lake, minutes=0)
    assert (probe.current, probe.contest.model) == (False, network_id)
    assert query_rows(fine_tuned_lake, "SELECT DISTINCT model FROM predictions") == [(network_id,)]
    forced = siftlake.train(fine_tuned_lake, minutes=0, force=True)
    assert query_rows(fine_tuned_lake, "SELECT id FROM models WHERE current") == [(forced.model,)]
    siftlake.undo(fine_tuned_lake, forced.run)
    assert query_rows(fine_tuned_lake, "SELECT id FROM models WHERE current") == [(network_id,)]


def test_audit_flags_label_that_confident_network_contradicts(fine_tuned_lake, tmp_path):
    query = "SELECT path FROM predictions JOIN samples ON id = sample_id WHERE label = 'down' AND split = 'test'"
    path = query_value(fine_tuned_lake, f"{query} ORDER BY confidence DESC LIMIT 1")
    siftlake.label(fine_tuned_lake, write_file(tmp_path / "t.csv", f"file,label\n{path},across\n"))
    siftlake.audit(fine_tuned_lake)
    issues = query_rows(
        fine_tuned_lake,
        "SELECT path, suggestion FROM issues JOIN samples ON id = sample_id WHERE kind = 'model_disagrees'",
    )
    assert (path, "down") in issues
    assert len(issues) < 4


@pytest.mark.parametrize("is_network", [True, False])
def test_onnx_export_matches_stored_predictions(fine_tuned_lake, fine_tuned_template, tmp_path, is_network, tiny_cnn):
    from PIL import Image

    if not is_network:
        siftlake.train(fine_tuned_lake, minutes=0, encoder=tiny_cnn, force=True)
    siftlake.export(fine_tuned_lake, tmp_path / "out", format="onnx")
    predict = runtime.load(tmp_path / "out")
    for uri, label, confidence in query_rows(
        fine_tuned_lake, "SELECT uri, label, confidence FROM predictions JOIN samples s ON id = sample_id LIMIT 30"
    ):
        probabilities = predict(np.asarray(Image.open(uri).convert("RGB"))).probabilities
        assert probabilities[["across", "down"].index(label)] == pytest.approx(confidence, abs=0.1)
    assert b"site-packages" not in (tmp_path / "out/model.onnx").read_bytes()


def test_evaluate_on_another_dataset_excludes_training_images(fine_tuned_lake, fine_tuned_template, tmp_path):
    training_path = query_value(fine_tuned_lake, "SELECT min(path) FROM samples WHERE split = 'train'")
    write_file(
        write_stripe_classes(tmp_path / "site", 10, start=500) / training_path,
        (fine_tuned_template[0] / "stripes" / training_path).read_bytes(),
    )
    shutil.move(tmp_path / "site/down/500.png", write_file(tmp_path / "site/<b>/x.png", b""))
    siftlake.ingest(fine_tuned_lake, tmp_path / "site", labels="folders")
    result = siftlake.evaluate(fine_tuned_lake, dataset="site", model=fine_tuned_template[1].model, by="label")
    assert (result.split, result.score.samples, result.fitted_on, result.unknown) == ("all", 20, 1, ["<b>"])
    assert (result.slices["<b>"].accuracy, result.slices["across"].samples) == (0, 10)
    assert "<b>/x.png" in [example.path for example in result.worst]
    page = Path(result.report).read_text()
    assert "&lt;b&gt;/x.png" in page
    assert "data:image/jpeg" in page
    assert siftlake.predict(fine_tuned_lake, dataset="site", model=fine_tuned_template[1].model).images == 21
    assert query_value(fine_tuned_lake, "SELECT count(*) FROM all_predictions", dataset="site") == 21


def test_renaming_a_class_preserves_its_score(fine_tuned_lake, fine_tuned_template):
    siftlake.classes(fine_tuned_lake, rename=["down=upright"])
    result = siftlake.evaluate(fine_tuned_lake, by="brightness")
    assert result.score.accuracy == fine_tuned_template[1].scores["test"].accuracy
    assert [row["label"] for row in result.score.classes] == ["across", "upright"]
    assert [name[:2] for name in result.slices] == ["Q1", "Q2", "Q3", "Q4"]


def test_predicting_files_does_not_modify_the_lake(fine_tuned_lake, tmp_path):
    history = siftlake.history(fine_tuned_lake)
    source = write_stripe_classes(tmp_path / "new", 3, start=700)
    write_file(source / "broken.png", b"\x89PNG\r\n\x1a\n")
    result = siftlake.predict(fine_tuned_lake, source, out=tmp_path / "out")
    assert [row.label for row in result.predictions] == [row.path.split("/")[0] for row in result.predictions]
    assert (result.images, list(result.skipped)) == (6, [str(source / "broken.png")])
    assert (tmp_path / "out/predictions.csv").read_text().splitlines()[0].endswith("path,label,confidence")
    assert siftlake.history(fine_tuned_lake) == history
    with pytest.raises(SiftlakeError, match="never overwrites"):
        siftlake.predict(fine_tuned_lake, source, out=tmp_path / "out")


def test_notes_report_imported_embeddings_and_class_missing_from_train(labelled_lake):
    assert "not be fine-tuned" in siftlake.train(labelled_lake).notes[0]
    path = query_value(labelled_lake, "SELECT min(path) FROM samples WHERE split = 'val'")
    siftlake.label(
        labelled_lake, write_file(labelled_lake.parent / "t.csv", f"file,label\n{path},novel\n"), review=True
    )
    expected_note = "occur in val but not in train count as errors: 'novel'"
    assert any(expected_note in note for note in siftlake.train(labelled_lake).notes)
    with pytest.raises(SiftlakeError, match="vectors from a file"):
        siftlake.predict(labelled_lake, labelled_lake.parent)
    with pytest.raises(SiftlakeError, match="vectors from a file"):
        siftlake.export(labelled_lake, labelled_lake.parent / "model", format="onnx")


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("train", {"task": "count"}, "Unknown task"),
        ("train", {"task": "detect"}, "needs boxes on at least 4"),
        ("train", {"architecture": "deeplabv3"}, "Choose one of 'light'"),
        ("train", {"background": True}, "--task segment"),
        ("train", {"minutes": -1}, "--minutes"),
        ("evaluate", {"by": "site"}, "no column 'site'"),
        ("evaluate", {"task": "segment"}, "no segment model"),
        ("evaluate", {"split": "dev"}, "Unknown split"),
        ("evaluate", {"split": "all", "where": "split = 'train'"}, "fitted on"),
        ("predict", {"model": "train-0"}, "no model 'train-0'"),
        ("predict", {"fps": 2}, "go with a SOURCE"),
    ],
)
def test_invalid_options_raise_and_write_nothing(fine_tuned_lake, command, options, message):
    history = siftlake.history(fine_tuned_lake)
    with pytest.raises(SiftlakeError, match=message):
        getattr(siftlake, command)(fine_tuned_lake, **options)
    assert siftlake.history(fine_tuned_lake) == history
