"""Archives, WebDataset shards and Parquet files with images are ingested like directories."""

import io
import json
import shutil
import struct
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import siftlake
from siftlake.errors import SiftlakeError
from siftlake.formats.containers import unpacking
from siftlake.pipelines.datasets.source_listing import list_source_temporarily
from siftlake.progress import ignore_progress
from tests.support.annotations import get_boxes
from tests.support.basics import create_image, encode_image, get_labels_by_path, query_rows, query_value, write_file
from tests.support.videos import write_video

IMAGES = [encode_image(create_image(seed)) for seed in range(8)]
CLASS_TREE = {
    "set/train/cat/0.png": IMAGES[0],
    "set/train/dog/é 1.png": IMAGES[1],
    "set/val/cat/0.png": IMAGES[2],
    "set/README.md": "text",
    "__MACOSX/set/._0.png": "metadata",
}
MASK = encode_image(Image.fromarray((np.indices((72, 96))[1] > 40).astype(np.uint8)))


def write_archive(path, members):
    """Write `members`, each bytes or text by name, in the format that the suffix of `path` names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    contents = {name: data.encode() if isinstance(data, str) else data for name, data in members.items()}
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in contents.items():
                archive.writestr(name, data)
        return path
    with tarfile.open(path, "w" if path.suffix == ".tar" else f"w:{path.suffix[1:]}") as archive:
        for name, data in contents.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


def write_parquet(path, columns, features):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns).replace_schema_metadata(metadata), path, row_group_size=2)
    return path


def list_members(source):
    """Return the image paths of `source`, and the reason for each unreadable name."""
    with list_source_temporarily(str(source), ignore_progress) as listing:
        problems = {uri.removeprefix(str(source)): reason for uri, reason in listing.unreadable.items()}
        return listing.files["path"].to_list(), problems


def get_splits_and_labels(lake):
    query = "SELECT path, split, label FROM samples LEFT JOIN labels ON id = sample_id"
    return {path: (split, label) for path, split, label in query_rows(lake, query)}


def test_archive_is_ingested_like_a_directory_and_only_once(lake, tmp_path):
    archive = write_archive(tmp_path / "pets.tar.gz", CLASS_TREE)
    result = siftlake.ingest(lake, archive, labels="folders")
    assert (result.dataset, result.added, result.archives, result.other_files) == ("pets", 3, 1, 1)
    expected = {
        "set/train/cat/0.png": ("train", "cat"),
        "set/train/dog/é 1.png": ("train", "dog"),
        "set/val/cat/0.png": ("val", "cat"),
    }
    assert get_splits_and_labels(lake) == expected
    for _ in range(2):
        repeated = siftlake.ingest(lake, archive, labels="folders")
        assert (repeated.run, repeated.already_there) == (None, 3)
        shutil.rmtree(lake / "cache")
    assert siftlake.ingest(lake, archive.rename(tmp_path / "renamed.tar.gz")).moved == 3

    (tmp_path / "renamed.tar.gz").unlink()
    shutil.rmtree(lake / "cache")
    moved_lake = lake.rename(tmp_path / "moved-lake")
    assert siftlake.check(moved_lake).ok
    assert get_splits_and_labels(moved_lake) == expected
    siftlake.export(moved_lake, tmp_path / "out", format="folders")
    assert sorted(path.read_bytes() for path in (tmp_path / "out").rglob("*.png")) == sorted(IMAGES[:3])


def test_changed_archive_never_puts_another_image_under_a_label(lake, tmp_path):
    source = tmp_path / "source"
    write_archive(source / "a.zip", {"0.png": IMAGES[0], "1.png": IMAGES[1], "2.png": IMAGES[2]})
    write_file(source / "loose.png", IMAGES[4])
    siftlake.ingest(lake, source)
    siftlake.label(lake, write_file(tmp_path / "t.csv", "file,label\n0.png,cat\n1.png,dog\n"))
    write_file(source / "a.zip", b"PK\x03\x04 an incomplete upload")
    result = siftlake.ingest(lake, source, prune=True)
    assert (result.missing, query_value(lake, "SELECT uri FROM rejects")) == (0, str(source / "a.zip"))

    write_archive(source / "a.zip", {"0.png": IMAGES[3], "1.png": IMAGES[1]})
    result = siftlake.ingest(lake, source, prune=True)
    assert (result.added, result.overwritten, result.rejected) == (1, 1, 0)
    assert {path: label for path, (_, label) in get_splits_and_labels(lake).items()} == {
        "a/0.png": None,
        "a/1.png": "dog",
        "loose.png": None,
    }
    assert siftlake.check(lake).ok


def test_annotations_videos_and_bad_files_in_an_archive(lake, tmp_path):
    members = {
        "data.yaml": "train: images/train\nval: images/train\nnames: [cat, dog]\n",
        "images/train/0.png": IMAGES[0],
        "images/train/bad.png": "not an image",
        "labels/train/0.txt": "1 0.5 0.5 0.5 0.5\n",
        "clip.ts": write_video(tmp_path / "clip.ts", 5).read_bytes(),
        "script.ts": "export const é = 1;\n",
    }
    archive = write_archive(tmp_path / "yolo.zip", members)
    assert siftlake.ingest(lake, archive).added == 2
    assert get_boxes(lake)["images/train/0.png"] == [("dog", 24, 18, 72, 54)]
    assert query_rows(lake, "SELECT uri, reason FROM rejects") == [(f"{archive}/images/train/bad.png", "not an image")]
    assert siftlake.ingest(lake, archive).run is None
    shutil.rmtree(lake / "cache")
    assert siftlake.check(lake).ok


def test_annotations_beside_an_archive_and_in_another_one(lake, tmp_path):
    source = tmp_path / "source"
    write_archive(source / "images.zip", {"images/0.png": IMAGES[0], "images/1.png": IMAGES[1]})
    write_file(source / "masks/0.png", MASK)
    write_archive(source / "tables.zip", {"grades.csv": "file,label\n0.png,good\n1.png,bad\n"})
    siftlake.ingest(lake, source, labels=source / "tables.zip/grades.csv")
    assert get_labels_by_path(lake) == {"images/0.png": "good", "images/1.png": "bad"}
    siftlake.label(lake, write_archive(tmp_path / "more.zip", {"masks/1.png": MASK}))
    assert query_value(lake, "SELECT count(DISTINCT sample_id) FROM masks") == 2
    assert siftlake.ingest(lake, source, labels=source / "tables.zip/grades.csv").run is None


def test_webdataset_shards_give_labels_splits_and_metadata(lake, tmp_path):
    for index, name in enumerate(["pets-train-000000.tar", "pets-train-000001.tar", "pets-validation-000000.tar"]):
        members = {
            "0001.png": IMAGES[index],
            "0001.cls": f"{index % 2}\n",
            "0001.txt": f"caption {index}",
            "0001.json": json.dumps({"camera": "north"}),
        }
        write_archive(tmp_path / "shards" / name, members)
    result = siftlake.ingest(lake, tmp_path / "shards")
    assert (result.other_files, result.rejected) == (0, 0)
    assert get_splits_and_labels(lake) == {
        "train/pets-train-000000/0001.png": ("train", "0"),
        "train/pets-train-000001/0001.png": ("train", "1"),
        "val/pets-validation-000000/0001.png": ("val", "0"),
    }
    metadata = json.loads(query_value(lake, "SELECT meta FROM samples WHERE split = 'val'"))
    assert metadata == {"camera": "north", "caption": "caption 2"}
    assert siftlake.ingest(lake, tmp_path / "shards").run is None


def test_hugging_face_parquet_gives_class_names_and_splits(lake, tmp_path):
    features = {"image": {"_type": "Image"}, "species": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    paths = ["../../a.png", "a.png", None, "missing.png"]
    images = [{"bytes": data, "path": path} for data, path in zip([*IMAGES[:3], None], paths, strict=True)]
    columns = {"image": images, "species": [1, 0, 1, 0], "id": [2, 1, 0, 3]}
    write_parquet(tmp_path / "set/data/train-00000-of-00001.parquet", columns, features)
    columns = {"image": [{"bytes": IMAGES[3], "path": "a.png"}], "species": [-1], "id": [0]}
    write_parquet(tmp_path / "set/data/test-00000-of-00001.parquet", columns, features)
    assert siftlake.ingest(lake, tmp_path / "set").rejected == 1
    assert get_splits_and_labels(lake) == {
        "data/train/train-00000-of-00001/a.png": ("train", "dog"),
        "data/train/train-00000-of-00001/000001-a.png": ("train", "cat"),
        "data/train/train-00000-of-00001/000002.png": ("train", "dog"),
        "data/test/test-00000-of-00001/a.png": ("test", None),
    }
    assert siftlake.ingest(lake, tmp_path / "set").run is None


def test_parquet_with_a_mask_column_and_a_chosen_label_column(lake, tmp_path):
    columns = {"annotation": [MASK] * 2, "pixel_values": IMAGES[:2], "coarse": ["a", "b"], "fine": ["x", "y"]}
    siftlake.ingest(lake, write_parquet(tmp_path / "scenes.parquet", columns, {}), column="fine")
    assert get_labels_by_path(lake) == {"scenes/pixel_values/000000.png": "x", "scenes/pixel_values/000001.png": "y"}
    assert query_value(lake, "SELECT count(DISTINCT sample_id) FROM masks") == 2


def test_arrow_stream_is_read(tmp_path):
    table = pa.table({"image": [{"bytes": IMAGES[0], "path": "a.png"}]})
    with pa.ipc.new_stream(str(tmp_path / "data-00000-of-00001.arrow"), table.schema) as writer:
        writer.write_table(table)
    assert list_members(tmp_path) == (["data-00000-of-00001/a.png"], {})


@pytest.mark.parametrize("suffix", ["zip", "tar", "tar.bz2", "tar.xz"])
def test_no_member_is_written_outside_its_directory(tmp_path, suffix):
    outside_names = ["../escaped.png", str(tmp_path / "absolute.png"), "a/../../escaped.png", "..\\escaped.png"]
    members = dict.fromkeys([*outside_names, "./a\\b.png", "a/b.png/c.png", "x" * 300 + ".png"], IMAGES[0])
    archive = write_archive(tmp_path / f"a.{suffix}", members)
    root = tmp_path / "cache/root"
    root.mkdir(parents=True)
    unpacker = unpacking.Unpacker(root, 1)
    with archive.open("rb") as file:
        unpacker.unpack(file, archive.name, None)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {archive, root / "a/b.png"}
    assert len(unpacker.problems) == 6


def test_links_are_followed_only_inside_the_archive(tmp_path):
    outside_file = write_file(tmp_path / "outside.png", IMAGES[1])
    path = write_archive(tmp_path / "a.tar", {"a/0.png": IMAGES[0]})
    links = [
        ("b/soft.png", tarfile.SYMTYPE, "../a/0.png"),
        ("b/hard.png", tarfile.LNKTYPE, "a/0.png"),
        ("b/outside.png", tarfile.SYMTYPE, str(outside_file)),
    ]
    with tarfile.open(path, "a") as archive:
        for name, link_type, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = link_type, target
            archive.addfile(entry)
    paths, problems = list_members(path)
    assert (paths, list(problems)) == (["a/0.png", "b/hard.png", "b/soft.png"], ["/b/outside.png"])


def test_nested_archives_become_directories_up_to_a_depth(tmp_path):
    content = write_archive(tmp_path / "cat.tar", {"0.png": IMAGES[0]}).read_bytes()
    inner = write_archive(tmp_path / "train.zip", {"cat.tar": content}).read_bytes()
    outer = write_archive(tmp_path / "all.zip", {"train.zip": inner})
    assert list_members(outer) == (["train/cat/0.png"], {})
    paths, problems = list_members(write_archive(tmp_path / "deep.zip", {"all.zip": outer.read_bytes()}))
    assert (paths, problems) == ([], {"/all/train/cat.tar": "it is nested in more than 2 archives"})


def test_archive_that_is_already_extracted_is_skipped(tmp_path):
    write_archive(tmp_path / "backup.zip", {f"photos/{index}.png": IMAGES[index] for index in range(3)})
    write_archive(tmp_path / "photos.zip", {"0.png": IMAGES[5]})
    for index in range(2):
        write_file(tmp_path / f"photos/{index}.png", IMAGES[index])
    assert list_members(tmp_path) == (["photos.zip/0.png", "photos/0.png", "photos/1.png"], {})


@pytest.mark.parametrize(("name", "length"), [("a.tar", 0.5), ("a.tar", 100), ("a.tar.gz", 0.9)])
def test_truncated_tar_keeps_its_complete_members(tmp_path, name, length):
    noise = np.random.default_rng(0).bytes(2**17)
    path = write_archive(tmp_path / name, {"0.png": IMAGES[0], "1.png": noise})
    data = path.read_bytes()
    write_file(path, data[: int(length * len(data)) if length < 1 else data.index(b"1.png") + length])
    paths, problems = list_members(path)
    assert paths == ["0.png"]
    assert "truncated" in problems[""]


def test_archive_that_declares_too_much_is_refused_without_unpacking(lake, tmp_path):
    data = bytearray(write_archive(tmp_path / "a.zip", {"0.png": IMAGES[0], "1.png": IMAGES[1]}).read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, 2**31)
    with pytest.raises(SiftlakeError, match=r"unpacks to more than 1\.0 GiB"):
        siftlake.ingest(lake, write_file(tmp_path / "a.zip", bytes(data)))
    entry = tarfile.TarInfo("1.png")
    entry.size = 2**31
    first_member = write_archive(tmp_path / "a.tar", {"0.png": IMAGES[0]}).read_bytes()
    with pytest.raises(SiftlakeError, match="unpacks to more than"):
        siftlake.ingest(lake, write_file(tmp_path / "a.tar", first_member + entry.tobuf()))
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.parametrize(("name", "reason"), [("a.7z", "extract it first"), ("a.zip", "not a zip or tar archive")])
def test_unreadable_archive_is_named(lake, tmp_path, name, reason):
    with pytest.raises(SiftlakeError, match=reason):
        siftlake.ingest(lake, write_file(tmp_path / name, "<html>Not found</html>" * 50))
