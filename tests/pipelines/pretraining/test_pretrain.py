"""`pretrain`: which images it trains on, when its encoder is activated, and how it fails and resumes."""

import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import siftlake
from siftlake import SiftlakeError
from siftlake.engine import training_step
from siftlake.pipelines.pretraining import trainer
from tests.support.basics import query_rows, query_value, run_cli, write_file
from tests.support.learnable_sets import write_stripe_classes


@pytest.fixture(scope="module")
def stripes_template(tmp_path_factory):
    """A lake whose active embeddings are random, so that any trained encoder is better."""
    root = tmp_path_factory.mktemp("stripes")
    siftlake.ingest(root / "lake", write_stripe_classes(root / "stripes", 60), labels="folders", domain="cloth")
    paths = [path for (path,) in query_rows(root / "lake", "SELECT path FROM samples")]
    np.savez(root / "noise.npz", names=paths, vectors=np.random.default_rng(0).normal(size=(len(paths), 16)))
    siftlake.embed(root / "lake", encoder=root / "noise.npz")
    siftlake.split(root / "lake", val=0.25)
    return root


@pytest.fixture
def stripes_lake(stripes_template, lake):
    return shutil.copytree(stripes_template / "lake", lake)


@pytest.fixture
def fast_options(tiny_cnn):
    return {"backbone": tiny_cnn, "scratch": True, "size": 32, "epochs": 8, "batch": 26}


@pytest.fixture
def pretrained_paths(monkeypatch):
    """The paths of the images that are passed to `pretrain_backbone`."""
    paths = []

    def record_paths(config, backbone, setup, images, *arguments):
        paths.extend(images["path"])
        return trainer.pretrain_backbone(config, backbone, setup, images, *arguments)

    monkeypatch.setattr("siftlake.pipelines.pretraining.pretrain.pretrain_backbone", record_paths)
    return paths


def get_active_key(lake):
    return query_value(lake, "SELECT encoder FROM encoders")


def format_cli_options(options, *names):
    return [argument for name in names for argument in (f"--{name}", str(options[name]))]


def test_better_encoder_is_activated_and_used_by_other_commands(
    stripes_lake, stripes_template, fast_options, pretrained_paths, tmp_path
):
    previous_key = get_active_key(stripes_lake)
    result = siftlake.pretrain(stripes_lake, **fast_options)
    trial = result.trials["stripes"]
    assert (trial.against, trial.activated, result.learned.preset) == (previous_key, True, "sensor")
    assert trial.proof.after.few_label > 0.8 > trial.proof.before.few_label
    assert {"loss", "chance", "spread", "knn"} <= result.learned.curve[-1].keys()
    assert sorted(pretrained_paths) == sorted(
        siftlake.sql(stripes_lake, "SELECT path FROM samples WHERE split = 'train'")["path"]
    )
    assert (get_active_key(stripes_lake), query_value(stripes_lake, "SELECT count(*) FROM embeddings")) == (
        result.encoder,
        120,
    )
    assert not list((stripes_lake / "cache" / "fits").iterdir())

    moved_lake = stripes_lake.rename(tmp_path / "new_location")
    image = stripes_template / "stripes/down/003.png"
    assert siftlake.search(moved_lake, image, n=1).matches[0].path == "down/003.png"
    assert siftlake.train(moved_lake).scores["test"].accuracy > 0.9
    stored_embedding = np.array(
        query_value(
            moved_lake, "SELECT vector FROM embeddings JOIN samples ON id = sample_id WHERE path = 'down/003.png'"
        )
    )
    siftlake.export(moved_lake, tmp_path / "timm", format="timm", encoder=result.run)
    model = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        features = model(transform(Image.open(image).convert("RGB"))[None])
    assert torch.nn.functional.normalize(features)[0].numpy() @ stored_embedding > 0.99

    siftlake.undo(moved_lake, result.run)
    assert get_active_key(moved_lake) == previous_key


@pytest.mark.long
def test_worse_encoder_is_stored_but_not_activated(stripes_lake, fast_options, tmp_path):
    paths, labels = zip(
        *query_rows(stripes_lake, "SELECT path, label FROM samples JOIN labels ON id = sample_id"), strict=True
    )
    one_hot = np.array([[label == "down", label == "across"] for label in labels])
    noise = np.random.default_rng(0).normal(0, 0.05, (120, 2))
    np.savez(tmp_path / "perfect.npz", names=paths, vectors=one_hot + noise)
    previous_key = siftlake.embed(stripes_lake, encoder=tmp_path / "perfect.npz").encoder
    result = siftlake.pretrain(stripes_lake, **fast_options | {"epochs": 1})
    assert result.trials["stripes"].proof.gain <= 0
    assert get_active_key(stripes_lake) == previous_key
    assert siftlake.embed(stripes_lake, encoder=result.run).encoder == result.encoder == get_active_key(stripes_lake)


@pytest.mark.long
def test_summary_without_labels_suggests_judge_option(stripes_lake, fast_options):
    options = format_cli_options(fast_options, "backbone", "size", "epochs", "batch")
    process = run_cli("pretrain", "--scratch", *options, "--label-set", "none yet", "--lake", stripes_lake)
    run_id = siftlake.history(stripes_lake).runs[-1].id
    assert f"siftlake pretrain --judge {run_id}" in process.stdout
    assert get_active_key(stripes_lake).startswith("noise")
    assert siftlake.pretrain(stripes_lake, judge=run_id).trials["stripes"].activated
    assert query_value(stripes_lake, "SELECT model FROM encoders") == run_id


@pytest.mark.long
def test_domain_spans_datasets_and_excludes_their_held_out_images(
    stripes_lake, stripes_template, fast_options, pretrained_paths, tmp_path, tiny_vit
):
    test_path = query_value(stripes_lake, "SELECT min(path) FROM samples WHERE split = 'test'")
    write_file(
        write_stripe_classes(tmp_path / "more/train", 5, start=100) / "copy.png",
        (stripes_template / "stripes" / test_path).read_bytes(),
    )
    siftlake.ingest(stripes_lake, tmp_path / "more", domain="cloth")
    siftlake.embed(stripes_lake, dataset="more", encoder=tiny_vit)
    siftlake.split(stripes_lake, dataset="more", val=0, test=0)
    siftlake.ingest(stripes_lake, write_stripe_classes(tmp_path / "other", 5, start=200), domain="paper")
    result = siftlake.pretrain(stripes_lake, domain="cloth", **fast_options | {"epochs": 1})
    assert (result.dataset, sorted(result.trials)) == (None, ["more", "stripes"])
    assert sum(path.startswith("train/") for path in pretrained_paths) == 10
    assert not {test_path, "train/copy.png", "down/200.png"} & set(pretrained_paths)
    assert siftlake.undo(stripes_lake, result.run).undone == result.run


@pytest.mark.long
def test_killed_run_is_not_recorded_and_resumes(stripes_lake, fast_options):
    options = format_cli_options(fast_options, "backbone", "size", "batch")
    program = (
        "from siftlake.engine import training_loop; from siftlake.__main__ import main;"
        "training_loop.CHECKPOINT_SECONDS = 0; main()"
    )
    arguments = ["pretrain", "--scratch", "--epochs", "30", *options, "--lake", stripes_lake]
    process = subprocess.Popen([sys.executable, "-c", program, *arguments])
    while process.poll() is None and not list(stripes_lake.glob("cache/fits/*/checkpoint.pt")):
        time.sleep(0.02)
    process.kill()
    process.wait()
    assert "pretrain" not in [run.verb for run in siftlake.history(stripes_lake).runs]
    summary = siftlake.pretrain(stripes_lake, **fast_options | {"epochs": 30}).learned
    assert (summary.resumed, summary.epochs) == (True, 30)
    assert siftlake.check(stripes_lake).ok


@pytest.mark.long
def test_swav_runs_on_a_vit_in_two_processes(stripes_lake, fast_options, tiny_vit):
    result = siftlake.pretrain(
        stripes_lake,
        **fast_options
        | {"backbone": tiny_vit, "scratch": False, "method": "swav", "devices": 2, "epochs": 4, "batch": 13},
    )
    assert result.ok
    assert result.learned.epochs == 4
    assert result.encoder.startswith("vit_tiny_patch16_224-32px")


def test_failed_training_stores_no_encoder(stripes_lake, fast_options, monkeypatch):
    monkeypatch.setattr(training_step, "MAX_GRADIENT_NORM", 1e30)
    result = siftlake.pretrain(stripes_lake, **fast_options | {"learning_rate": 1e30})
    assert (result.ok, result.folder) == (False, None)
    assert json.loads(query_value(stripes_lake, "SELECT outcome FROM runs WHERE verb = 'pretrain'"))["learned"][
        "failure"
    ]
    with pytest.raises(SiftlakeError, match="no encoder from a run"):
        siftlake.embed(stripes_lake, encoder=result.run)


def test_modified_weights_are_detected_and_rejected(stripes_lake, fast_options):
    result = siftlake.pretrain(stripes_lake, **fast_options | {"epochs": 1})
    write_file(stripes_lake / result.folder / "model.safetensors", b"other")
    assert [fault.problem for fault in siftlake.check(stripes_lake).faults] == ["changed since it was written"]
    with pytest.raises(SiftlakeError, match="changed since"):
        siftlake.train(stripes_lake, encoder=result.run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "dino"}, "Choose one of 'swav'"),
        ({"preset": "space"}, "Unknown preset"),
        ({"minutes": 0}, "above 0"),
        ({"minutes": float("nan")}, "--minutes"),
        ({"batch": 1}, "at least 2"),
        ({"size": 10**6}, "at most"),
        ({"domain": "sea"}, "The domains are 'cloth'"),
        ({"backbone": "resnet1800"}, "Unknown encoder"),
        ({"where": "path LIKE '%/00_.png' AND label = 'down'"}, "at least 16"),
    ],
)
def test_invalid_options_raise_and_write_nothing(stripes_lake, fast_options, options, message):
    history = siftlake.history(stripes_lake)
    with pytest.raises(SiftlakeError, match=message):
        siftlake.pretrain(stripes_lake, **fast_options | options)
    assert siftlake.history(stripes_lake) == history
