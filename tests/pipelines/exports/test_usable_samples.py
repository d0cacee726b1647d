import shutil

import polars as pl
import pytest
from PIL import Image

import siftlake
from siftlake import SiftlakeError
from siftlake.formats.export_formats import FORMATS
from siftlake.lake.store import Lake
from siftlake.lake.writing import RunOutcome, begin_run
from tests.support.annotations import write_coco_file
from tests.support.basics import create_image, query_rows, query_value, run_cli, write_file
from tests.support.clustered_lake import import_labels, list_images_in_split

EXPECTED_EXCLUSIONS = {"unusable": 1, "held_out_copy": 3}


@pytest.fixture(scope="module")
def lake_with_leaks(tmp_path_factory):
    """Declared splits with boxes and class labels, an unusable sample, and three copies of held-out images."""
    root = tmp_path_factory.mktemp("leaky")
    splits = ["train"] * 4 + ["val"] * 2 + ["test"] * 2
    images = {f"{split}/{index}.png": create_image(index) for index, split in enumerate(splits)}
    brightened_copy = create_image(7).point(lambda level: min(level + 3, 255))
    images |= {
        "train/exact.png": create_image(4),
        "train/bright.png": brightened_copy,
        "val/of_test.png": create_image(6),
    }
    for path, image in images.items():
        write_file(root / "images" / path, image)
    lake = root / "lake"
    siftlake.ingest(lake, root / "images")
    siftlake.label(lake, write_file(root / "labels.csv", "file,label\n" + "".join(f"{path},cat\n" for path in images)))
    for sample_id, path in query_rows(lake, "SELECT id, path FROM samples"):
        if path == "train/0.png":
            siftlake.skip(lake, [sample_id], unusable=True)
    square = {"segmentation": [[1, 1, 20, 1, 20, 20, 1, 20]]}
    boxes = [(index, 1, square) for index in range(len(images))]
    siftlake.label(lake, write_coco_file(root / "boxes.json", boxes, list(images)))
    return lake


def get_paths(lake, sample_ids):
    paths = dict(query_rows(lake, "SELECT id, path FROM samples"))
    return sorted(paths[sample_id] for sample_id in sample_ids)


@pytest.mark.parametrize("format_name", FORMATS)
def test_every_format_omits_and_counts_unusable_samples_and_held_out_copies(lake_with_leaks, tmp_path, format_name):
    result = siftlake.export(lake_with_leaks, tmp_path / "out", format=format_name)
    image_contents = {
        path.read_bytes() for path in (tmp_path / "out").rglob("*.png") if "masks" not in path.parent.parts[-2:]
    }
    assert (result.samples, len(image_contents), result.excluded) == (7, 7, EXPECTED_EXCLUSIONS)


@pytest.mark.parametrize("task", ["classify", "detect", "images"])
def test_torch_dataset_omits_the_same_samples_whatever_the_query_selects(lake_with_leaks, task):
    assert siftlake.torch_dataset(lake_with_leaks, task=task).excluded == EXPECTED_EXCLUSIONS
    training = siftlake.torch_dataset(lake_with_leaks, "SELECT id FROM samples WHERE split = 'train'", task=task)
    assert get_paths(lake_with_leaks, training.sample_ids) == ["train/1.png", "train/2.png", "train/3.png"]
    assert len(siftlake.torch_dataset(lake_with_leaks, task=task, include_excluded=True)) == 11


def test_the_summary_lists_exclusions_and_an_option_writes_them(lake_with_leaks, tmp_path):
    summary = run_cli("export", tmp_path / "out", "--format", "parquet", "--lake", lake_with_leaks).stdout
    assert "3 copies of val or test samples" in summary and "1 marked unusable" in summary
    assert "Nothing was lost" not in summary
    with pytest.raises(SiftlakeError, match=r"1 marked unusable\. Pass --include-excluded"):
        siftlake.export(lake_with_leaks, tmp_path / "none", format="csv", where="split = 'excluded'")
    result = siftlake.export(lake_with_leaks, tmp_path / "all", format="csv", include_excluded=True)
    assert (result.samples, result.excluded) == (11, {})
    assert [count for loss, count in result.lost.items() if "`train` excludes" in loss] == [4]


def test_train_evaluate_and_torch_dataset_agree(lake_with_leaks, lake, tmp_path, tiny_cnn):
    shutil.copytree(lake_with_leaks, lake)
    siftlake.label(lake, write_file(tmp_path / "dogs.csv", "file,label\ntrain/1.png,dog\n"), review=True)
    siftlake.embed(lake, encoder=tiny_cnn)
    result = siftlake.train(lake, task="classify", minutes=0)
    counts = {"train": result.trained_on} | {split: score.samples for split, score in result.scores.items()}
    assert counts == {"train": 3, "val": 2, "test": 2}
    for split, count in counts.items():
        assert len(siftlake.torch_dataset(lake, where=f"split = '{split}'")) == count
        assert siftlake.evaluate(lake, split=split).score.samples == count
    evaluation = siftlake.evaluate(lake, split="all")
    assert (evaluation.score.samples, evaluation.excluded) == (4, EXPECTED_EXCLUSIONS)


def add_synthetic_sample(lake, directory, seed):
    """Ingest one synthetic image, and return its sample id."""
    write_file(directory / f"synthetic{seed}.png", create_image(seed))
    siftlake.ingest(lake, directory, dataset="images", synthetic=True)
    return query_value(lake, f"SELECT id FROM samples WHERE path = 'synthetic{seed}.png'")


def append_rows(lake, table, rows):
    with begin_run(Lake.open(lake), "fill", "images", {}, ()) as run:
        run.write(table, pl.DataFrame(rows))
        run.finish(RunOutcome())


def test_an_image_generated_from_a_copy_of_a_held_out_image_is_omitted(lake_with_leaks, lake, tmp_path):
    shutil.copytree(lake_with_leaks, lake)
    ids_by_path = dict(query_rows(lake, "SELECT path, id FROM samples"))
    leaked_id, independent_id = (add_synthetic_sample(lake, tmp_path / "generated", seed) for seed in (100, 101))
    sources = [[ids_by_path["train/1.png"], ids_by_path["train/exact.png"]], [ids_by_path["train/1.png"]]]
    append_rows(lake, "fills", {"sample_id": [leaked_id, independent_id], "sources": sources})
    result = siftlake.export(lake, tmp_path / "out", format="csv", where="synthetic", images=False)
    assert result.excluded == {"generated_from_copy": 1}
    assert pl.read_csv(tmp_path / "out/labels.csv")["sample_id"].to_list() == [independent_id]


def test_synthetic_samples_in_val_or_test_are_omitted(lake_with_leaks, lake, tmp_path):
    shutil.copytree(lake_with_leaks, lake)
    sample_ids = [add_synthetic_sample(lake, tmp_path / "renders", seed) for seed in (100, 101, 102)]
    # No command assigns a synthetic sample to val or test, so the splits are written directly.
    append_rows(lake, "splits", {"sample_id": sample_ids, "split": ["train", "val", "test"], "declared": True})
    result = siftlake.export(lake, tmp_path / "out", format="csv", where="synthetic", images=False)
    assert result.excluded == {"synthetic_held_out": 2}
    assert pl.read_csv(tmp_path / "out/labels.csv")["sample_id"].to_list() == sample_ids[:1]


def test_a_new_copy_without_a_split_or_an_embedding_is_omitted(labelled_lake, tmp_path):
    uri = query_value(labelled_lake, "SELECT min(uri) FROM samples WHERE split = 'test'")
    write_file(tmp_path / "new/copy.png", Image.open(uri).resize((64, 64), Image.Resampling.NEAREST))
    siftlake.ingest(
        labelled_lake, tmp_path / "new", dataset=query_value(labelled_lake, "SELECT min(dataset) FROM samples")
    )
    assert siftlake.export(labelled_lake, tmp_path / "out", format="csv", images=False).excluded == {"held_out_copy": 1}


def test_a_withheld_label_is_in_no_export_until_it_is_reviewed(labelled_lake, tmp_path):
    index = list_images_in_split(labelled_lake, "train")[0]
    import_labels(labelled_lake, {index: index + 1}, "wrong.csv")
    siftlake.clean(labelled_lake)
    withheld = siftlake.sql(labelled_lake, "SELECT sample_id FROM labels WHERE withheld")["sample_id"].to_list()
    assert get_paths(labelled_lake, withheld) == [f"{index:03}.png"]
    for format_name in ("csv", "folders"):
        result = siftlake.export(labelled_lake, tmp_path / format_name, format=format_name)
        assert (result.samples, result.labels, result.excluded) == (239, 239, {"withheld_label": 1})
    for format_name in ("cvat", "label-studio", "parquet"):
        result = siftlake.export(labelled_lake, tmp_path / format_name, format=format_name, images=False)
        assert (result.samples, result.labels, result.withheld_labels) == (240, 239, 1)
    assert withheld[0] not in pl.read_parquet(tmp_path / "parquet/labels.parquet")["sample_id"]
    queued = siftlake.export(labelled_lake, tmp_path / "queue", format="csv", queue=True, where="withheld")
    assert (queued.samples, queued.labels) == (1, 0)
    assert siftlake.export(labelled_lake, tmp_path / "all", format="csv", include_excluded=True).labels == 240
    assert [len(siftlake.torch_dataset(labelled_lake, task=task)) for task in ("classify", "images")] == [239, 240]
    import_labels(labelled_lake, {index: index}, "reviewed.csv", review=True)
    assert siftlake.export(labelled_lake, tmp_path / "reviewed", format="csv", images=False).labels == 240
