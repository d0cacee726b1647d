"""Which data set a directory belongs to, and what happens when its files are gone."""

import shutil

import pytest

import siftlake
from siftlake.errors import EmptySourceError
from tests.support.basics import (
    create_class_directories,
    create_image,
    get_labels_by_path,
    query_rows,
    query_value,
    write_file,
)
from tests.support.videos import write_video


def count_samples(lake):
    return dict(query_rows(lake, "SELECT dataset, count(*) FROM samples GROUP BY 1"))


def test_edited_copy_gets_its_own_dataset_which_follows_a_move(small_lake, photos, tmp_path):
    copy = shutil.copytree(photos, tmp_path / "v2")
    write_file(copy / "red/000.png", create_image(99))
    assert siftlake.ingest(small_lake, copy).dataset == "v2"
    (copy / "blue/000.png").unlink()
    result = siftlake.ingest(small_lake, copy.rename(tmp_path / "v3"), prune=True)
    assert (result.dataset, result.moved, result.missing) == ("v2", 11, 1)
    assert count_samples(small_lake) == {"photos": 12, "v2": 11}


def test_directories_with_one_base_name_are_separate_datasets(small_lake, photos, tmp_path):
    sources = [
        shutil.copytree(photos, tmp_path / "b/photos"),
        create_class_directories(tmp_path / "c/b/photos", 1, start=9),
    ]
    names = [siftlake.ingest(small_lake, source).dataset for source in (*sources, sources[0])]
    assert names == ["b-photos", "b-photos-2", "b-photos"]
    assert siftlake.ingest(small_lake, photos / "red").dataset == "photos"
    assert count_samples(small_lake) == {"photos": 12, "b-photos": 12, "b-photos-2": 3}


@pytest.mark.parametrize("options", [{"copy": True}, {"crop": "0.5"}], ids=str)
def test_prune_drops_stored_images_and_frames_until_their_files_return(lake, tmp_path, options):
    source = create_class_directories(tmp_path / "line", 1)
    write_video(source / "red/clip.mp4", 20)
    siftlake.ingest(lake, source, labels="folders", **options)
    expected = query_rows(lake, "SELECT id, uri, label FROM samples JOIN labels ON id = sample_id ORDER BY id")
    (source / "red").rename(tmp_path / "removed")
    result = siftlake.ingest(lake, source, prune=True)
    assert (result.missing, result.pruned) == (2, True)
    assert get_labels_by_path(lake) == {"green/000.png": "green", "blue/000.png": "blue"}
    assert query_value(lake, "SELECT count(*) FROM videos") == 0
    (tmp_path / "removed").rename(source / "red")
    assert siftlake.ingest(lake, source).added == 0
    assert query_rows(lake, "SELECT id, uri, label FROM samples JOIN labels ON id = sample_id ORDER BY id") == expected
    assert siftlake.check(lake).ok


def test_empty_source_adds_and_prunes_nothing(lake, photos, tmp_path):
    siftlake.ingest(lake, photos, copy=True)
    shutil.rmtree(photos)
    photos.mkdir()
    result = siftlake.ingest(lake, photos, prune=True, labels="folders")
    assert (result.run, result.empty_source, result.missing, result.pruned) == (None, True, 12, False)
    write_file(photos / "partial.png", b"")
    result = siftlake.ingest(lake, photos, prune=True)
    assert (result.empty_source, result.rejected, result.pruned) == (True, 1, False)
    assert count_samples(lake) == {"photos": 12}
    with pytest.raises(siftlake.SiftlakeError, match="does not exist"):
        siftlake.ingest(lake, tmp_path / "fotos", dataset="photos")
    (tmp_path / "new").mkdir()
    with pytest.raises(EmptySourceError):
        siftlake.ingest(lake, tmp_path / "new")


def test_job_with_an_empty_source_succeeds_on_the_first_and_on_a_later_run(lake, tmp_path):
    def run_job():
        result = siftlake.job(lake, "run", job_file)
        assert result.ok
        return result.steps[0]

    source = tmp_path / "incoming"
    source.mkdir()
    job_file = write_file(tmp_path / "job.toml", "[[step]]\nverb = 'ingest'\nsource = 'incoming'\nprune = true")
    assert run_job().status == "unchanged"
    image = write_file(source / "a.png", create_image(0))
    assert run_job().result.added == 1
    image.unlink()
    step = run_job()
    assert (step.status, step.result.empty_source, step.result.missing) == ("unchanged", True, 1)
    assert count_samples(lake) == {"incoming": 1}
