import numpy as np
import pytest

import siftlake
from siftlake import SiftlakeError
from tests.support.basics import create_image, query_rows, write_file
from tests.support.clustered_lake import CLASS_NAMES, add_images
from tests.support.videos import write_video


def import_site_table(lake, numbers, get_site, **columns):
    header = ",".join(["file,label,site", *columns])
    lines = (
        ",".join(
            [
                f"{index:03}.png",
                CLASS_NAMES[index % 3],
                get_site(index),
                *(get_value(index) for get_value in columns.values()),
            ]
        )
        for index in numbers
    )
    siftlake.label(lake, write_file(lake.parent / "t.csv", "\n".join([header, *lines])))


def get_splits_by_site(lake):
    return {
        site: set(splits)
        for site, splits in query_rows(lake, "SELECT lower(meta->>'site'), list(split) FROM samples GROUP BY 1")
    }


def test_fractions_are_met_per_class_and_split_is_idempotent(lake, labelled_lake):
    result = siftlake.split(lake, val=0.2, test=0.25)
    counts = query_rows(
        lake, "SELECT DISTINCT split, count(*) FROM samples JOIN labels ON id = sample_id GROUP BY split, label"
    )
    assert (sorted(counts), result.moved > 0) == ([("test", 20), ("train", 44), ("val", 16)], True)
    assert siftlake.split(lake).run is None
    siftlake.undo(lake, result.run)
    assert siftlake.split(lake).samples == {"train": 192, "val": 24, "test": 24}


def test_sites_stay_in_one_split_as_data_arrives(lake, tmp_path):
    add_images(lake, tmp_path / "images", 120)
    import_site_table(lake, range(120), lambda index: ("site" if index % 2 else "Site") + str(index // 30))
    siftlake.audit(lake)
    assert siftlake.split(lake, by="site").groups == {"train": 2, "val": 1, "test": 1}
    before, initial_splits = get_splits_by_site(lake), query_rows(lake, "SELECT id, split FROM samples")
    add_images(lake, tmp_path / "images", 60, start=120)
    import_site_table(lake, range(120, 180), lambda index: f"site{index % 5}")
    assert siftlake.audit(lake).issues["leak"] == 0
    assert get_splits_by_site(lake) == before | {"site4": {"train"}}
    assert set(initial_splits) <= set(query_rows(lake, "SELECT id, split FROM samples"))


def test_declared_splits_are_kept_and_their_leaks_reported_until_redraw(lake, tmp_path):
    add_images(lake, tmp_path / "images", 60)
    import_site_table(
        lake, range(60), lambda index: str(index // 10), split=lambda index: "test" if index >= 55 else "train"
    )
    result = siftlake.split(lake, by="site")
    assert (result.declared, result.crossing, siftlake.audit(lake).issues["leak"]) == (60, 1, 5)
    assert siftlake.split(lake, redraw=True).declared == 0
    assert {len(splits) for splits in get_splits_by_site(lake).values()} == {1}
    assert siftlake.audit(lake).issues["leak"] == 0
    assert siftlake.split(lake, redraw=True).run is None


def test_videos_are_split_without_vectors_and_a_divided_video_is_a_leak(lake, tmp_path):
    for number in range(3):
        write_video(
            tmp_path / f"clips/{number}.mp4",
            [np.asarray(create_image(10 * number + index)) for index in range(4)],
            rate=1,
        )
    siftlake.ingest(lake, tmp_path / "clips")
    assert siftlake.split(lake).samples == {"train": 4, "val": 4, "test": 4}
    siftlake.label(
        lake, write_file(tmp_path / "t.csv", "video,start_s,end_s,label,split\n0.mp4,0,3,a,train\n0.mp4,3,4,a,test")
    )
    assert siftlake.audit(lake).issues["leak"] == 3


def test_empty_holdout_split_is_filled_and_the_other_is_unchanged(lake, tmp_path, tiny_vit):
    for number, count in enumerate((2, 9, 9)):
        write_video(
            tmp_path / f"clips/{number}.mp4",
            [np.asarray(create_image(10 * number + index)) for index in range(count)],
            rate=1,
        )
    siftlake.run(lake, tmp_path / "clips", encoder=tiny_vit)
    assert query_rows(lake, "SELECT DISTINCT video FROM samples WHERE split <> 'train'") == [("0.mp4",)]
    assert siftlake.split(lake).samples == {"train": 9, "val": 9, "test": 2}
    siftlake.export(lake, tmp_path / "out", format="folders")
    assert (tmp_path / "out/test/unlabelled/0-000001.jpg").exists()


def test_duplicates_revealed_by_a_new_encoder_are_excluded_from_the_earlier_split(lake, tmp_path):
    names = [f"{pair:02}{suffix}.png" for pair in range(60) for suffix in "ab"]
    for number, name in enumerate(names):
        write_file(tmp_path / "images" / name, create_image(number // 2).rotate(180 * (number % 2)))
    siftlake.ingest(lake, tmp_path / "images")
    vectors = np.random.default_rng(0).normal(size=(120, 32))
    np.savez(tmp_path / "unrelated.npz", names=names, vectors=vectors)
    np.savez(tmp_path / "paired.npz", names=names, vectors=vectors[:60].repeat(2, axis=0) + vectors / 100)
    query = "SELECT list(split ORDER BY path) FROM samples GROUP BY path[:2] ORDER BY path[:2]"
    siftlake.embed(lake, encoder=tmp_path / "unrelated.npz")
    siftlake.audit(lake)
    before = siftlake.sql(lake, query).to_series().to_list()
    assert ["train", "test"] in before
    siftlake.embed(lake, encoder=tmp_path / "paired.npz")
    assert siftlake.audit(lake).issues["leak"] == 0
    last_splits = [max(pair, key=["train", "val", "test"].index) for pair in before]
    expected = [
        [split if split == last else "excluded" for split in pair]
        for pair, last in zip(before, last_splits, strict=True)
    ]
    assert siftlake.sql(lake, query).to_series().to_list() == expected
    assert siftlake.split(lake).moved == 0


def test_drifted_batch_and_domain_are_reported(lake, tmp_path):
    add_images(lake, tmp_path / "images", 150, domain="day")
    assert [(drift.kind, drift.images_differ) for drift in siftlake.audit(lake).drift] == []
    add_images(lake, tmp_path / "images", 60, start=150, shift=0.2, domain="night")
    images_differ = {(drift.kind, drift.versus): drift.images_differ for drift in siftlake.audit(lake).drift}
    assert images_differ == {("split", "train"): False, ("domain", "day"): True, ("batch", "all earlier"): True}


@pytest.mark.parametrize(
    ("options", "message"), [({"by": "sight"}, "Choose one of 'domain'"), ({"val": 0.95}, "under 1")]
)
def test_invalid_split_options_are_rejected(labelled_lake, options, message):
    with pytest.raises(SiftlakeError, match=message):
        siftlake.split(labelled_lake, **options)
