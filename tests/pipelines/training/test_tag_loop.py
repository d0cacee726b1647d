"""Selection, cleaning, training, evaluation and prediction of tags."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image

import siftlake
from siftlake import SiftlakeError
from siftlake.cli.summaries import format_summary
from tests.support.basics import query_rows, query_value, write_file
from tests.support.clustered_lake import import_labels, list_images_in_split, query_image_numbers
from tests.support.tagged_lake import TAG_NAMES, add_taggable_images, get_tags_by_path, get_true_tags, import_tags

IMAGE_COUNT = 200


@pytest.fixture(scope="module")
def _template(tmp_path_factory):
    root = tmp_path_factory.mktemp("tag_loop")
    add_taggable_images(root / "lake", root / "images", IMAGE_COUNT)
    siftlake.split(root / "lake")
    return root / "lake"


@pytest.fixture
def lake(_template, tmp_path):
    return shutil.copytree(_template, tmp_path / "lake")


def test_a_sheet_is_filled_and_a_job_trains_a_probe(lake, tmp_path):
    import_tags(lake, {number: get_true_tags(number) for number in range(120)})
    selection = siftlake.select(lake, 10)
    assert all(int(pick.path[:3]) >= 120 for pick in selection.picks)  # an image without tags is labelled
    query = "SELECT path, suggestion FROM queue JOIN samples ON id = sample_id WHERE split = 'train'"
    assert all(json.loads(tags) == get_true_tags(int(path[:3])) for path, tags in query_rows(lake, query))
    sheet = pl.read_csv(selection.sheet)
    cells = ["|".join(get_true_tags(int(path[:3]))) or "none" for path in sheet["path"]]
    sheet.with_columns(tags=pl.Series(cells)).write_csv(selection.sheet)
    siftlake.label(lake, selection.sheet)
    assert query_value(lake, "SELECT count(*) FROM queue") == 0
    assert all("cow" in get_true_tags(int(pick.path[:3])) for pick in siftlake.select(lake, 3, find="cow").picks)

    job = write_file(tmp_path / "job.toml", "[[step]]\nverb = 'train'\nminutes = 0\n[[step]]\nverb = 'evaluate'\n")
    trained, evaluated = (step.result for step in siftlake.job(lake, "run", job).steps)
    assert (trained.task, list(trained.thresholds)) == ("tag", TAG_NAMES)
    assert evaluated.score.macro_f1 == trained.scores["test"].macro_f1 > 0.95
    query = "SELECT path, list(label ORDER BY label) FROM predictions JOIN samples ON id = sample_id GROUP BY 1"
    matches = [tags == (get_true_tags(int(path[:3])) or [None]) for path, tags in query_rows(lake, query)]
    assert len(matches) == IMAGE_COUNT and np.mean(matches) > 0.95
    assert "Thresholds: 'cow'" in format_summary("train", trained, {"lake": None})
    with pytest.raises(SiftlakeError, match="has only tags"):
        siftlake.fill(lake)


def test_suspect_tags_are_cleaned_independently_of_class_labels(lake):
    train_numbers, test_number = list_images_in_split(lake, "train"), list_images_in_split(lake, "test")[0]
    missing, spurious = (next(number for number in train_numbers if number % 8 == value) for value in (3, 6))
    true_tags = {number: get_true_tags(number) for number in range(IMAGE_COUNT)}
    errors = {missing: ["grass"], spurious: TAG_NAMES, test_number: get_true_tags(test_number ^ 2)}
    import_tags(lake, true_tags | errors)
    import_labels(lake, {number: (number & 1) ^ (number == spurious) for number in range(IMAGE_COUNT)})
    audit = siftlake.audit(lake)
    assert (audit.issues["wrong_tags"], audit.issues["label"]) == (3, 1)

    def list_withheld():
        query = "SELECT path, task, label FROM labels JOIN samples ON id = sample_id WHERE withheld"
        return {(int(path[:3]), task, label) for path, task, label in query_rows(lake, query)}

    cleaned = siftlake.clean(lake)
    assert list_withheld() == {(spurious, "tag", "cow"), (spurious, "classify", "bee")}
    assert query_image_numbers(lake, "SELECT sample_id FROM queue") == errors.keys()
    assert f"{missing:03}.png: lacks 'cow'" in format_summary("clean", cleaned, {"lake": None})
    trained = siftlake.train(lake, task="tag", minutes=0)
    assert (trained.withheld, trained.trained_on) == (2, len(train_numbers))
    assert siftlake.torch_dataset(lake, task="tag").excluded == {"withheld_label": 2}
    assert "add <span" in Path(siftlake.report(lake).path).read_text()

    sheet = pl.read_csv(cleaned.tag_sheet)
    sheet.with_columns(tags="suggested tags").write_csv(cleaned.tag_sheet)
    review = siftlake.label(lake, cleaned.tag_sheet, review=True)
    expected_tags = {f"{number:03}.png": tags for number, tags in true_tags.items()}
    assert get_tags_by_path(lake) == expected_tags
    query = "SELECT kind, status FROM issues WHERE kind IN ('label', 'wrong_tags')"
    assert set(query_rows(lake, query)) == {("label", "withheld"), ("wrong_tags", "answered")}
    assert list_withheld() == {(spurious, "classify", "bee")}

    siftlake.undo(lake, review.run)
    siftlake.clean(lake, policy="relabel")
    assert get_tags_by_path(lake) == expected_tags | {f"{test_number:03}.png": errors[test_number]}


@pytest.mark.long
def test_a_network_learns_tags_and_its_export_applies_the_thresholds(tmp_path, tiny_cnn):
    lake, names = tmp_path / "scenes_lake", ["red", "blue"]
    rows = []
    for number in range(96):
        rng = np.random.default_rng(number)
        pixels = rng.integers(90, 170, (32, 32, 3), np.uint8)
        tags = [name for bit, name in enumerate(names) if number >> bit & 1]
        for name in tags:
            top, left = rng.integers(18), 18 * names.index(name)
            pixels[top : top + 14, left : left + 14] = (250, 30, 30) if name == "red" else (30, 30, 250)
        write_file(tmp_path / f"scenes/{number:03}.png", Image.fromarray(pixels))
        rows.append({"file": f"{number:03}.png", "tags": tags, "split": "val" if number >= 64 else "train"})
    siftlake.ingest(lake, tmp_path / "scenes", labels=pl.DataFrame(rows))
    vectors = np.random.default_rng(0).normal(size=(96, 16))  # a probe on these is useless
    np.savez(tmp_path / "noise.npz", names=[row["file"] for row in rows], vectors=vectors)
    siftlake.embed(lake, encoder=tmp_path / "noise.npz")
    result = siftlake.train(lake, encoder=tiny_cnn, epochs=12, batch=16, flips=False)
    assert result.scores["val"].macro_f1 > 0.9

    siftlake.export(lake, tmp_path / "model", format="onnx")
    runtime = runpy.run_path(str(tmp_path / "model/predict.py"))
    predict = runtime["load"](tmp_path / "model")
    for row in rows[:4]:
        path = tmp_path / "scenes" / row["file"]
        exported_tags = [result.classes[index] for index in predict(np.asarray(Image.open(path))).labels]
        assert set(exported_tags) == set(row["tags"])
    assert [row.label for row in siftlake.predict(lake, tmp_path / "scenes/000.png").predictions] == [None]
