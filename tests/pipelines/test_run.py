import csv
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.errors import NotEnoughLabelsError
from tests.support.basics import (
    create_class_directories,
    create_image,
    get_labels_by_path,
    query_rows,
    query_value,
    read_all_files,
    write_file,
)


@pytest.fixture
def image_directory(tmp_path):
    return create_class_directories(tmp_path / "pool", 30)


@pytest.fixture
def embedded_lake(lake, image_directory, tiny_vit):
    siftlake.ingest(lake, image_directory)
    siftlake.embed(lake, encoder=tiny_vit)
    return lake


def write_true_labels(sheet):
    with open(sheet, encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    with open(sheet, "w", newline="") as file:
        csv.writer(file).writerows([header, *([*row[:3], row[1].split("/")[0]] for row in rows)])


def parse_html_tags(path):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(Path(path).read_text())
    return tags


def test_the_loop_from_no_labels_to_a_scored_model(lake, image_directory, tiny_vit):
    first = siftlake.run(lake, image_directory, encoder=tiny_vit, n=20)
    assert first.train is None
    assert "label" in first.audit.not_run
    assert sorted(query_rows(lake, "SELECT split, count(*) FROM samples GROUP BY 1")) == [
        ("test", 9),
        ("train", 72),
        ("val", 9),
    ]
    assert [pick.split for pick in first.select.picks] == ["train"] * 20

    write_true_labels(first.select.sheet)
    before = read_all_files(lake)
    repeated = siftlake.run(lake, image_directory, n=20)
    assert (repeated.select.picks, repeated.select.sheet) == ([], first.select.sheet)
    assert read_all_files(lake) == before
    assert siftlake.label(lake, repeated.select.sheet).labels.added == 20
    assert query_value(lake, "SELECT count(*) FROM queue") == 0

    second = siftlake.run(lake, image_directory, n=20)
    assert second.train.trained_on == 20  # no pick moves to val, although val lacks every class
    assert second.train.scores == {}
    assert not {pick.path for pick in second.select.picks} & set(get_labels_by_path(lake))
    assert query_rows(lake, "SELECT DISTINCT round FROM queue") == [(2,)]
    assert (
        query_value(lake, "SELECT avg((path LIKE label || '/%')::INT) FROM predictions JOIN samples ON id = sample_id")
        == 1
    )
    assert len(get_labels_by_path(lake)) == 20
    assert siftlake.run(lake, image_directory, n=20).train.scores == second.train.scores


def test_rounds_never_repeat_an_image_and_end_when_the_pool_is_exhausted(embedded_lake, image_directory):
    for index in range(10):
        shutil.copy(image_directory / f"red/{index:03}.png", image_directory / f"copy{index}.png")
    siftlake.ingest(embedded_lake, image_directory)
    siftlake.embed(embedded_lake)
    assert [len(siftlake.select(embedded_lake, 40).picks) for _ in range(4)] == [40, 40, 10, 0]
    assert (
        query_value(embedded_lake, "SELECT count(DISTINCT content_hash) FROM queue JOIN samples ON id = sample_id")
        == 90
    )


def test_select_respects_its_filter_and_can_be_undone(embedded_lake):
    result = siftlake.select(embedded_lake, 12, where="path LIKE 'blue/%'", strategy="random")
    assert [pick.path[:4] for pick in result.picks] == ["blue"] * 12
    siftlake.undo(embedded_lake, result.run)
    assert query_value(embedded_lake, "SELECT count(*) FROM queue") == 0


def test_splits_are_stable_and_a_later_duplicate_gets_the_split_of_its_original(embedded_lake, image_directory):
    siftlake.select(embedded_lake, 1)
    before = dict(query_rows(embedded_lake, "SELECT path, split FROM samples"))
    original = next(path for path, split in before.items() if split == "test")
    shutil.copy(image_directory / original, image_directory / "late.png")
    siftlake.ingest(embedded_lake, create_class_directories(image_directory, 10, start=100))
    siftlake.embed(embedded_lake)
    siftlake.select(embedded_lake, 1)
    after = dict(query_rows(embedded_lake, "SELECT path, split FROM samples"))
    assert before.items() <= after.items()
    assert (after["late.png"], list(after.values()).count("test")) == ("test", 12)


def test_held_out_labels_never_reach_the_model(embedded_lake, image_directory, tmp_path):
    siftlake.ingest(embedded_lake, image_directory, labels="folders")
    siftlake.train(embedded_lake)
    query = "SELECT sample_id, label, confidence FROM predictions ORDER BY 1"
    before = query_rows(embedded_lake, query)
    for split, column_count in (("test", 3), ("val", 2)):  # val calibrates the confidence
        held_out = siftlake.sql(embedded_lake, f"SELECT path, 'wrong' AS label FROM samples WHERE split = '{split}'")
        siftlake.label(embedded_lake, write_file(tmp_path / "t.csv", held_out.write_csv()))
        result = siftlake.train(embedded_lake, minutes=0)
        assert (result.current, result.scores[split].accuracy) == (True, 0)
        assert [row[:column_count] for row in query_rows(embedded_lake, query)] == [
            row[:column_count] for row in before
        ]


def test_commands_name_their_missing_prerequisite(small_lake, tiny_vit):
    with pytest.raises(SiftlakeError, match="siftlake embed"):
        siftlake.select(small_lake)
    siftlake.embed(small_lake, encoder=tiny_vit)
    with pytest.raises(NotEnoughLabelsError):
        siftlake.train(small_lake)
    with pytest.raises(SiftlakeError, match="No sample matches"):
        siftlake.select(small_lake, where="width < 0")


@pytest.mark.parametrize(
    "options", [{"n": 0}, {"strategy": "best"}, {"encoder": "nope"}, {"precision": "int4"}, {"encoder": "v.npz"}]
)
def test_an_invalid_option_is_rejected_before_anything_is_written(lake, photos, tiny_vit, options):
    with pytest.raises(SiftlakeError):
        siftlake.run(lake, photos, **{"encoder": tiny_vit} | options)
    assert not lake.exists()


@pytest.mark.long
@pytest.mark.parametrize("seeds", [[0], [0, 1], [0] * 12, range(12)], ids=["one", "two", "copies", "few"])
def test_tiny_sets_of_one_class_still_get_a_report(lake, tmp_path, tiny_vit, seeds):
    for index, seed in enumerate(seeds):
        write_file(tmp_path / f"photos/{'only' if index % 2 == 0 else 'unlabelled'}/{index}.png", create_image(seed))
    result = siftlake.run(lake, tmp_path / "photos", labels="folders", encoder=tiny_vit)
    assert result.train is None
    assert "Not checked" in Path(result.report).read_text()


def test_the_report_is_self_contained_and_escapes_names(lake, image_directory, tiny_vit):
    (image_directory / "red").rename(image_directory / "<script>x")
    (image_directory / "blue").rename(image_directory / "=1+1")
    write_file(image_directory / '=a" onerror="x.png', create_image(400))
    shutil.copy(image_directory / "green/000.png", image_directory / "=1+1/copy.png")
    result = siftlake.run(lake, image_directory, labels="folders", dataset="../<i>", encoder=tiny_vit)
    tags = parse_html_tags(result.report)
    assert Path(result.report).parent == lake / "reports"
    assert not [tag for tag, attributes in tags if tag in ("script", "link") or "onerror" in attributes]
    image_uris = [attributes.get("src") or attributes["href"] for tag, attributes in tags if tag in ("img", "image")]
    assert len(image_uris) > 10
    assert all(uri.startswith("data:image/jpeg;base64,/9j/") for uri in image_uris)
    assert sum(tag == "circle" for tag, _ in tags) == 92
    assert "&lt;script&gt;x" in Path(result.report).read_text()
    assert ",\"'=a" in Path(result.select.sheet).read_text()


def test_a_report_warns_when_its_audit_is_missing_or_out_of_date(small_lake, photos):
    def generate_report():
        return Path(siftlake.report(small_lake).path).read_text()

    assert "None found" not in generate_report()
    siftlake.audit(small_lake)
    assert "None found" in generate_report()
    assert "did not cover" not in generate_report()
    siftlake.ingest(small_lake, create_class_directories(photos, 1, start=50))
    assert "did not cover" in generate_report()


def test_real_photos_with_the_default_encoder(lake, tmp_path, real_data, default_encoder):
    for class_directory in (real_data / "flowers").glob("*/"):
        for file in sorted(class_directory.iterdir())[:60]:
            write_file(tmp_path / "flowers" / class_directory.name / file.name, file.read_bytes())
    result = siftlake.run(lake, tmp_path / "flowers", labels="folders")
    assert result.train.scores["test"].accuracy > 0.85
    assert result.audit.issues["label"] < 10
