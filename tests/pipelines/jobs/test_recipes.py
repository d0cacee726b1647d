"""Runs each example recipe on a small generated data set in its layout."""

import runpy
import sys

import polars as pl
import pytest

import siftlake
from siftlake import SiftlakeError, defaults
from tests.support.basics import create_class_directories, create_image, query_rows, query_value, write_file
from tests.support.diffusion_models import save_pixel_model
from tests.support.learnable_sets import write_segmentation_set
from tests.support.recipes import (
    RECIPE_DIRECTORY,
    create_depth_image,
    create_table_depth,
    run_recipe,
    write_complex_chip,
    write_towel_set,
    write_washing_site,
    write_washing_video,
)

ONE_EPOCH_REPLACEMENT = r"minutes = [12]0", "epochs = 1"


@pytest.fixture(autouse=True)
def _use_small_models(monkeypatch, tiny_vit, tiny_cnn):
    monkeypatch.setattr(defaults, "ENCODER", str(tiny_vit))
    monkeypatch.setattr(defaults, "BACKBONE", str(tiny_cnn))


def query_test_scores(lake, metric):
    return dict(query_rows(lake, f"SELECT architecture, (metrics->'test'->>'{metric}')::DOUBLE FROM models"))


@pytest.mark.long
def test_hand_washing(lake, tmp_path):
    write_washing_site(tmp_path / "videos/PSKUS", range(5))
    write_washing_site(tmp_path / "videos/METC", [5])
    video = write_washing_video(tmp_path / "new/x.mp4", 8)
    run_recipe("hand-washing", tmp_path, ('"(gru|flow)"', r'"\1"\nepochs = 40'))
    assert query_rows(lake, "SELECT DISTINCT video FROM samples WHERE split = 'test'") == [("METC/Videos/5.mp4",)]
    scores = query_test_scores(lake, "accuracy")
    assert scores["probe"] < 0.75 < 0.85 < min(scores["gru"], scores["flow"])
    assert pl.read_csv(next(tmp_path.glob("segments/*/seconds.csv")))["seconds"].sum() == pytest.approx(6)
    for (model,) in query_rows(lake, "SELECT id FROM models WHERE architecture <> 'probe'"):
        result = siftlake.predict(lake, video, model=model)
        assert [segment.label for segment in result.segments] == ["1", "2"]
        assert result.seconds["x.mp4"] == pytest.approx({"1": 3, "2": 3}, abs=0.7)
        file_predictions = siftlake.predict(lake, tmp_path / "videos/METC/Videos/5.mp4", model=model).predictions
        query = f"SELECT label FROM all_predictions JOIN samples ON id = sample_id WHERE model = '{model}'"
        stored_labels = siftlake.sql(lake, f"{query} AND path LIKE 'METC%' ORDER BY frame")["label"]
        assert (stored_labels == pl.Series(prediction.label for prediction in file_predictions)).mean() > 0.9
    with pytest.raises(SiftlakeError, match="takes 5 frames a second"):
        siftlake.predict(lake, video, model=model, fps=1)
    with pytest.raises(SiftlakeError, match="ONNX cannot represent"):
        siftlake.export(lake, tmp_path / "model", format="onnx", model=model)


def test_sonar_noise(lake, tmp_path, tiny_cnn):
    for index in range(60):
        write_complex_chip(
            tmp_path / f"chips/{('bottle', 'rock', 'can', 'tire', 'sand', 'weed')[index % 6]}/{index}.npy",
            index % 6 in (0, 2),
            index,
        )
    replacements = (
        ("resnet18.a1_in1k", str(tiny_cnn)),
        ("minutes = 10", "minutes = 0.005\nsize = 32"),
        ("seeds = 10", "seeds = 2"),
    )
    run_recipe("sonar-noise", tmp_path, *replacements, ("-0.5, -0.25, 0.25, 0.5", "-0.25"))
    assert query_value(lake, "SELECT count(DISTINCT (arm, seed)) FROM studies") == 3 * 2 * 2 * 2
    assert (
        query_value(lake, "SELECT min((metrics->>'auroc')::DOUBLE) FROM studies WHERE (arm->>'rate')::DOUBLE = 0") > 0.8
    )
    arms = [(row["init"], row["cleaned"], row["rate"]) for row in siftlake.history(lake).runs[-2].outcome["summary"]]
    assert arms == sorted(arms)  # the printed table pairs its rows by their order
    assert query_value(lake, "SELECT count(*) FROM models") == 0
    assert "vit" in query_value(lake, "SELECT encoder FROM encoders")


@pytest.mark.long
def test_towels(lake, tmp_path):
    table = write_towel_set(tmp_path / "shots", range(32))
    table[0], table[5] = (*table[0][:2], ""), (table[5][0], "", table[5][2])
    write_file(tmp_path / "towels.csv", "file,type,face\n" + "".join(",".join(row) + "\n" for row in table))
    for view in ("top", "side"):
        write_file(tmp_path / f"empty_{view}.png", create_depth_image(create_table_depth()))
    new_rows = write_towel_set(tmp_path / "new", range(40, 44))
    run_recipe("towels", tmp_path, ("minutes = 10", "epochs = 8\nbatch = 8"))
    assert dict(query_rows(lake, "SELECT label_set, architecture FROM models")) == {"type": "light", "face": "light"}
    assert pl.read_csv(next(tmp_path.glob("faces/*/predictions.csv"))).select("path", "label").rows() == [
        row[::2] for row in new_rows
    ]
    predictions = siftlake.predict(lake, tmp_path / "new", label_set="type").predictions
    assert [(prediction.path, prediction.label) for prediction in predictions] == [row[:2] for row in new_rows]
    assert len({file.read_bytes() for file in lake.glob("models/*/encoder/model.safetensors")}) == 1


@pytest.mark.long
def test_shelves(lake, tmp_path):
    for index in range(60):
        shop = "first" if index < 40 else "second"
        label, colour = (("empty", "red"), ("stocked", "blue"))[index % 2]
        write_file(
            tmp_path / f"{shop}_shop/{'unlabelled' if index < 10 else label}/{index}.png", create_image(index, colour)
        )
    run_recipe("shelves", tmp_path, ONE_EPOCH_REPLACEMENT)
    assert (
        query_value(
            lake, "SELECT count(*) FROM models JOIN runs r ON encoder = (outcome->>'encoder') AND verb = 'pretrain'"
        )
        == 2
    )
    assert query_rows(lake, "SELECT count(*), min((metrics->>'accuracy')::DOUBLE) FROM studies") == [(4, 1)]


@pytest.mark.long
def test_regions(lake, tmp_path):
    write_segmentation_set(tmp_path / "scenes", 15)
    write_file(tmp_path / "regions.csv", "old,new\nfloor,background\n")
    run_recipe("regions", tmp_path, ('"regions"', '"regions"\nsize = 96'))
    assert query_test_scores(lake, "miou")["regions"] > 0.75
    assert siftlake.evaluate(lake).score.miou == pytest.approx(query_test_scores(lake, "miou")["regions"])
    assert sorted(query_value(lake, "SELECT classes FROM models")) == ["background", "blue", "red"]


@pytest.mark.long
def test_the_whole_loop(lake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["answers.py", str(create_class_directories(tmp_path / "chips", 30))])
    runpy.run_path(str(RECIPE_DIRECTORY / "answers.py"))
    assert (pl.read_csv("truth.csv")["label"] != pl.read_csv("answers.csv")["label"]).sum() == 9
    fill_options = f"minutes = 1\nstrength = 0.1\nper_class = 16\nmodel = '{save_pixel_model(tmp_path / 'ddpm')}'\n"
    job_result = run_recipe(
        "whole-loop",
        tmp_path,
        ONE_EPOCH_REPLACEMENT,
        ("n = 50", "n = 10"),
        ("minutes = 1\n", fill_options),
        ("min_per_class = 3", "max_noise = 0.4"),
    )
    assert query_rows(lake, "SELECT count(*), sum(answered) FROM rounds") == [(4, 40)]
    assert query_value(lake, "SELECT count(*) FROM labels WHERE label_set = 'default' AND source <> 'fill'") == 40
    step_results = {step.verb: step.result for step in job_result.steps}
    fill_result = step_results["fill"]
    passed_count = sum(entry.passed for entry in fill_result.classes)
    assert passed_count == query_value(lake, "SELECT count(*) FROM fills WHERE status IN ('used', 'unused')") > 0
    assert max(ratio_score.synthetic for ratio_score in fill_result.shares) > 0
    assert step_results["train"].synthetic == fill_result.used
    assert (
        siftlake.evaluate(lake, model=query_value(lake, "SELECT id FROM models"), label_set="truth").score.accuracy
        > 0.75
    )
    assert list(tmp_path.glob("model/*/model.onnx"))
