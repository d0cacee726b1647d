import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

import siftlake
from tests.support.basics import (
    create_class_directories,
    create_clustered_vectors,
    create_image,
    encode_image,
    get_labels_by_path,
    query_rows,
    write_file,
)


def get_issues(lake, kind):
    query = f"""
        SELECT s.path, coalesce(o.path, suggestion) FROM issues JOIN samples s ON s.id = sample_id
        LEFT JOIN samples o ON o.id = other_id WHERE kind = '{kind}'"""
    return dict(query_rows(lake, query))


@pytest.fixture(scope="module")
def faulty_lake(tmp_path_factory, tiny_vit):
    root = create_class_directories(tmp_path_factory.mktemp("faulty") / "photos", 30)
    shutil.copy(root / "red/000.png", root / "red/copy.png")
    shutil.copy(root / "red/001.png", root / "blue/also red.png")
    write_file(root / "red/small.jpg", encode_image(create_image(2).resize((72, 54)), "JPEG", quality=70))
    write_file(root / "red/blurry.png", create_image(500).filter(ImageFilter.GaussianBlur(4)))
    write_file(root / "red/dark.png", create_image(501).point(lambda level: level // 12))
    write_file(root / "red/is green.png", create_image(502, "green"))
    siftlake.ingest(root.parent / "lake", root, labels="folders")
    siftlake.embed(root.parent / "lake", encoder=tiny_vit)
    return root.parent / "lake"


@pytest.fixture
def audited_lake(faulty_lake, lake):
    siftlake.audit(shutil.copytree(faulty_lake, lake))
    return lake


def test_each_injected_fault_is_found_and_no_label_changes(audited_lake, faulty_lake):
    assert get_issues(audited_lake, "duplicate") == {"red/copy.png": "red/000.png", "red/001.png": "blue/also red.png"}
    assert get_issues(audited_lake, "near_duplicate") == {"red/small.jpg": "red/002.png"}
    assert get_issues(audited_lake, "label_conflict") == {
        "red/001.png": "blue/also red.png",
        "blue/also red.png": "red/001.png",
    }
    assert (list(get_issues(audited_lake, "blurry")), list(get_issues(audited_lake, "dark"))) == (
        ["red/blurry.png"],
        ["red/dark.png"],
    )
    assert get_issues(audited_lake, "label")["red/is green.png"] == "green"
    assert set(get_issues(audited_lake, "label")) <= {"red/is green.png", "blue/also red.png", "red/dark.png"}
    assert get_issues(audited_lake, "leak") == {}
    assert get_labels_by_path(audited_lake) == get_labels_by_path(faulty_lake)


def test_repeated_audit_is_reused_and_resolved_issues_are_withdrawn(audited_lake, tmp_path):
    repeated = siftlake.audit(audited_lake)
    assert (repeated.run, repeated.issues["duplicate"]) == (None, 2)
    verdicts = write_file(tmp_path / "verdicts.csv", "file,label\nis green.png,red\nalso red.png,red\n")
    siftlake.label(audited_lake, verdicts, review=True)
    siftlake.audit(audited_lake, where="path = 'red/is green.png'")
    assert "red/is green.png" not in get_issues(audited_lake, "label")
    assert len(get_issues(audited_lake, "label_conflict")) == 2
    siftlake.audit(audited_lake)
    assert get_issues(audited_lake, "label_conflict") == {}


def test_checks_that_cannot_run_are_reported(small_lake, photos):
    write_file(photos / "again.jpg", encode_image(create_image(0), "JPEG", quality=80))
    siftlake.ingest(small_lake, photos)
    result = siftlake.audit(small_lake)
    assert set(result.not_run) == {"label", "label_conflict", "leak", "outlier", "drift"}
    assert result.issues == {"duplicate": 0, "near_duplicate": 1, "blurry": 0, "dark": 0}


def test_duplicate_across_declared_splits_is_a_leak_and_is_not_trained_on(lake, tmp_path, tiny_vit):
    create_class_directories(tmp_path / "set/train", 4)
    create_class_directories(tmp_path / "set/test", 1, start=4)
    write_file(tmp_path / "set/test/red/leak.jpg", encode_image(create_image(0), "JPEG"))
    siftlake.ingest(lake, tmp_path / "set", labels="folders")
    siftlake.embed(lake, encoder=tiny_vit)
    siftlake.audit(lake)
    assert get_issues(lake, "leak") == {"train/red/000.png": "test/red/leak.jpg"}
    trained = siftlake.train(lake, where="path NOT LIKE '%leak%'")
    assert (trained.trained_on, trained.leaks_left_out) == (11, 1)


def test_outlier_is_found_and_an_unchecked_class_is_named(lake, tmp_path):
    root = create_class_directories(tmp_path / "photos", 15)
    write_file(root / "stray/a.png", create_image(700))
    names = [str(path.relative_to(root)) for path in sorted(root.rglob("*.png"))]
    vectors = create_clustered_vectors(60)[0].reshape(15, 4, -1).transpose(1, 0, 2).reshape(60, -1)[:46]
    np.savez(tmp_path / "v.npz", names=names, vectors=vectors)
    siftlake.ingest(lake, root, labels="folders")
    siftlake.embed(lake, encoder=tmp_path / "v.npz")
    result = siftlake.audit(lake)
    assert (list(get_issues(lake, "outlier")), result.issues["label"]) == (["stray/a.png"], 0)
    assert "'stray' were not checked" in result.notes[0]


def test_similar_parts_and_a_part_with_a_defect_are_not_duplicates(lake, tmp_path):
    design = np.asarray(create_image(0, size=(128, 128)).convert("L"), float) + 60
    parts = [design + 0.25 * np.asarray(create_image(seed, size=(128, 128)).convert("L")) for seed in range(1, 20)]
    cracked = parts[0].copy()
    cracked[60:68, 40:56] = 0
    for name, pixels in {**dict(enumerate(parts)), "cracked": cracked, "brighter": parts[1] * 1.1}.items():
        write_file(tmp_path / f"parts/{name}.png", Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))
    siftlake.ingest(lake, tmp_path / "parts")
    siftlake.audit(lake)
    assert get_issues(lake, "near_duplicate") == {"brighter.png": "1.png"}
