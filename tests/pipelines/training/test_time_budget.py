"""`train` on a data set without embeddings: what it embeds, what it reports, and too short a budget."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

import siftlake
from siftlake import SiftlakeError, defaults
from siftlake.pipelines.training import embedding_policy, fine_tuning, planning
from siftlake.training.planning import planner, throughput
from tests.support.basics import query_rows, query_value, write_file
from tests.support.learnable_sets import write_detection_set, write_stripe_classes


@pytest.fixture
def detection_lake(lake, tmp_path):
    siftlake.ingest(lake, write_detection_set(tmp_path / "set", 60))
    return lake


def test_detector_needs_no_embeddings_and_reports_its_plan(detection_lake, tiny_cnn):
    result = siftlake.train(detection_lake, encoder=tiny_cnn, epochs=2, size=96, flips=False)
    assert query_value(detection_lake, "SELECT count(*) FROM embeddings") == 0
    assert (result.plan.encoder, result.plan.frozen, result.plan.canvas) == (str(tiny_cnn), False, (64, 96))
    assert [(stage.name, stage.epochs) for stage in result.stages] == [("every layer", pytest.approx(2, abs=0.2))]
    assert (result.trained_on, result.unpredicted, result.unembedded) == (36, 0, 60)


def test_too_short_budget_names_a_sufficient_one_and_stores_no_model(detection_lake, tiny_cnn):
    with pytest.raises(SiftlakeError, match=r"--minutes 0.0001 is too short .* at least --minutes \d"):
        siftlake.train(detection_lake, encoder=tiny_cnn, minutes=0.0001)
    assert query_value(detection_lake, "SELECT count(*) FROM models") == 0


def test_too_short_budget_keeps_the_probe(lake, tmp_path, tiny_cnn):
    source = write_stripe_classes(tmp_path / "stripes", 40)
    table = "".join(
        f"{path.relative_to(source)},{index % 2}\n" for index, path in enumerate(sorted(source.glob("*/*")))
    )
    siftlake.ingest(lake, source, labels=write_file(tmp_path / "random.csv", f"file,label\n{table}"))
    siftlake.split(lake, val=0.4)
    siftlake.embed(lake, encoder=tiny_cnn, precision="fp32")
    result = siftlake.train(lake, encoder=tiny_cnn, minutes=0.0001)
    assert (result.architecture, result.plan) == ("probe", None)
    assert "too short to train a network" in result.notes[0]


@pytest.mark.long
def test_race_continues_with_the_better_candidate(detection_lake, tiny_vit, tiny_cnn, monkeypatch):
    monkeypatch.setattr(defaults, "ENCODER", str(tiny_vit))
    monkeypatch.setattr(defaults, "TEXTURE_CNN", str(tiny_cnn))
    monkeypatch.setattr(planning, "MIN_COLOUR_DIFFERENCE", 256)  # only greyscale images are raced
    monkeypatch.setattr(planner, "MIN_TRANSFORMER_STEPS", 10**9)
    monkeypatch.setattr(fine_tuning, "MIN_RACE_VAL_IMAGES", 5)
    result = siftlake.train(detection_lake, minutes=60, epochs=3, size=96, flips=False)
    *trials, final = result.stages
    assert [trial.name for trial in trials] == [f"a trial of {encoder}" for encoder in (tiny_cnn, tiny_vit)]
    (winner,) = (trial for trial in trials if trial.kept)
    assert winner.val == max(trial.val for trial in trials)
    assert winner.name.endswith(result.plan.encoder)
    assert final.curve[-1]["loss"] < winner.curve[-1]["loss"]


def test_mirrored_and_rotated_copies_share_a_group_without_embeddings(lake, tmp_path):
    rng = np.random.default_rng(0)
    for index, operation in enumerate(list(Image.Transpose) * 3):
        image = Image.fromarray(rng.integers(0, 256, (24, 24), np.uint8)).resize((96, 96)).filter(ImageFilter.BLUR)
        write_file(tmp_path / "set" / f"{chr(97 + index)}-original.png", image)
        write_file(tmp_path / "set" / f"{chr(97 + index)}-copy.png", image.transpose(operation))
    siftlake.ingest(lake, tmp_path / "set")
    siftlake.split(lake)
    assert set(query_rows(lake, "SELECT count(*), count(DISTINCT path[1]) FROM samples GROUP BY group_id")) == {(2, 1)}


@pytest.mark.parametrize(("affordable_count", "embedded_count"), [(1000, 60), (100, 40), (60, 0)])
def test_classifier_embeds_only_what_its_budget_allows(
    lake, tmp_path, tiny_cnn, monkeypatch, affordable_count, embedded_count
):
    source = write_stripe_classes(tmp_path / "stripes", 30)
    table = "".join(f"{label}/{index:03}.png,{label}\n" for label in ("across", "down") for index in range(20))
    siftlake.ingest(lake, source, labels=write_file(tmp_path / "labels.csv", f"file,label\n{table}"))
    monkeypatch.setattr(embedding_policy, "EMBEDDING_SPEEDUP", 1)
    monkeypatch.setattr(throughput, "measure_embedding_seconds", lambda backbone: 3600 / affordable_count)
    result = siftlake.train(lake, encoder=tiny_cnn, minutes=60, epochs=1, flips=False)
    assert query_value(lake, "SELECT count(*) FROM embeddings") == embedded_count
    assert (result.unembedded, result.stages[0].name == "a linear probe") == (60 - embedded_count, embedded_count > 0)
