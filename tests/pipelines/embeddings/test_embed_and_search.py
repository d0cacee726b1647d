import os
import shutil

import numpy as np
import polars as pl
import pytest
from PIL import Image

import siftlake
from siftlake import SiftlakeError
from tests.support.basics import (
    create_class_directories,
    create_clustered_vectors,
    create_image,
    encode_image,
    query_rows,
    query_value,
    read_all_files,
    run_cli,
    write_file,
)
from tests.support.text_model import save_text_model


def load_vectors_by_path(lake):
    rows = query_rows(lake, "SELECT path, vector FROM embeddings JOIN samples ON id = sample_id ORDER BY path")
    return {path: np.array(vector) for path, vector in rows}


def test_only_new_images_are_embedded_and_duplicates_share_a_vector(small_lake, photos, tiny_vit):
    assert siftlake.embed(small_lake, encoder=tiny_vit).embedded == 12
    assert siftlake.embed(small_lake).run is None
    write_file(photos / "new.png", create_image(77))
    shutil.copy(photos / "red/000.png", photos / "copy.png")
    siftlake.ingest(small_lake, photos)
    assert siftlake.embed(small_lake).embedded == 1
    vectors = load_vectors_by_path(small_lake)
    assert np.linalg.norm(list(vectors.values()), axis=1) == pytest.approx([1] * 14, abs=1e-5)
    assert np.array_equal(vectors["copy.png"], vectors["red/000.png"])


def test_switching_encoders_keeps_the_vectors_of_both(small_lake, tiny_vit, tiny_cnn):
    first = siftlake.embed(small_lake, encoder=tiny_vit)
    second = siftlake.embed(small_lake, encoder=tiny_cnn, where="path LIKE 'red/%'")
    assert (second.embedded, second.without_vector) == (4, 8)
    assert query_rows(small_lake, "SELECT encoder, count(*) FROM embeddings GROUP BY 1") == [(second.encoder, 4)]
    assert siftlake.embed(small_lake, encoder=tiny_vit).embedded == 0
    assert query_rows(small_lake, "SELECT encoder, count(*) FROM embeddings GROUP BY 1") == [(first.encoder, 12)]


def test_a_changed_or_missing_original_gets_no_vector(small_lake, photos, tiny_vit):
    write_file(photos / "red/000.png", create_image(99))
    (photos / "red/001.png").unlink()
    result = siftlake.embed(small_lake, encoder=tiny_vit)
    assert (result.embedded, result.without_vector) == (10, 2)
    assert sorted(result.skipped.values()) == ["changed since it was ingested", "missing"]


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
def test_precomputed_embeddings_are_imported(small_lake, photos, tmp_path, suffix):
    names = ["red/000.png", "blue/001.png", "missing.png"]
    vectors = create_clustered_vectors(3)[0]
    file = tmp_path / f"embeddings{suffix}"
    if suffix == ".npz":
        np.savez(file, files=names, features=vectors * 1e30)
    else:
        pl.DataFrame({"note": list("xyz"), "file": names, "features": vectors * 5}).write_parquet(file)
    result = siftlake.embed(small_lake, encoder=file)
    assert (result.embedded, result.without_vector, list(result.skipped)) == (2, 10, ["missing.png"])
    assert load_vectors_by_path(small_lake)["blue/001.png"] == pytest.approx(vectors[1], abs=1e-6)
    assert siftlake.embed(small_lake, encoder=file).run is siftlake.embed(small_lake).run is None
    with pytest.raises(SiftlakeError, match="came from a file"):
        siftlake.search(small_lake, photos / "red/000.png")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"vectors": np.ones((12, 4))}, "which vector belongs"),
        ({"names": ["red/000.png"], "vectors": [[np.nan, 1]]}, "not finite"),
        ({"names": ["red/000.png"] * 2, "vectors": np.eye(2)}, "several vectors"),
        ({"names": ["other.png"], "vectors": [[1, 2]]}, "matches 0 samples"),
    ],
)
def test_an_invalid_embedding_file_changes_nothing(small_lake, tmp_path, arrays, message):
    np.savez(tmp_path / "v.npz", **arrays)
    files_before = read_all_files(small_lake)
    with pytest.raises(SiftlakeError, match=message):
        siftlake.embed(small_lake, encoder=tmp_path / "v.npz")
    assert read_all_files(small_lake) == files_before


def test_a_model_that_cannot_be_downloaded_leaves_no_lake(lake, photos, tmp_path):
    offline_environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "hub"),
        "SIFTLAKE_CACHE": str(tmp_path / "c"),
    }
    process = run_cli("run", photos, "--lake", lake, env=offline_environment)
    assert process.returncode == 2
    assert process.stderr.splitlines()[-1].startswith("siftlake: Could not load the weights")
    assert not lake.exists()


def test_search_by_image_matches_by_id_and_under_a_filter(lake, photos, tmp_path, tiny_vit):
    siftlake.ingest(lake, photos, labels="folders")
    siftlake.embed(lake, encoder=tiny_vit)
    query = write_file(tmp_path / "query.jpg", encode_image(create_image(1002, "green"), "JPEG", quality=95))
    matches = siftlake.search(lake, query, n=4).matches
    assert (matches[0].path, {match.label for match in matches}) == ("green/002.png", {"green"})
    matches_by_id = siftlake.search(lake, matches[0].sample_id, n=99).matches
    assert len(matches_by_id) == 11
    assert [match.similarity for match in matches_by_id] == sorted(
        (match.similarity for match in matches_by_id), reverse=True
    )
    assert [match.label for match in siftlake.search(lake, query, where="label = 'red'").matches] == ["red"] * 4
    for invalid_path in (tmp_path / "nothing.jpg", write_file(tmp_path / "text.jpg", "text")):
        with pytest.raises(SiftlakeError, match=invalid_path.name):
            siftlake.search(lake, invalid_path)


def test_sql_neighbours_agree_with_cosine_and_follow_history(small_lake, photos, tiny_vit):
    first_embed_run = siftlake.embed(small_lake, encoder=tiny_vit).run
    sample_id = query_value(small_lake, "SELECT id FROM samples WHERE path = 'red/000.png'")
    index_query = f"SELECT sample_id FROM neighbours('{sample_id}', 30) JOIN samples ON id = sample_id ORDER BY rank"
    cosine_query = f"""
        SELECT b.sample_id FROM embeddings a, embeddings b
        WHERE a.sample_id = '{sample_id}' AND b.sample_id <> a.sample_id
        ORDER BY cosine(a.vector, b.vector) DESC"""
    assert query_rows(small_lake, index_query) == query_rows(small_lake, cosine_query)
    siftlake.ingest(small_lake, create_class_directories(photos, 1, start=50))
    siftlake.embed(small_lake)
    assert query_rows(small_lake, index_query) == query_rows(small_lake, cosine_query)
    assert (
        len(query_rows(small_lake, index_query)),
        len(query_rows(small_lake, index_query, as_of=first_embed_run)),
    ) == (14, 11)
    shutil.rmtree(small_lake / "cache")
    assert query_value(small_lake, "SELECT count(*) FROM samples, neighbours(id, 2)") == 30
    with pytest.raises(SiftlakeError, match="No sample with the id 'x'"):
        query_rows(small_lake, "FROM neighbours('x', 3)")


def test_data_sets_are_searched_together_only_under_a_shared_encoder(small_lake, photos, tmp_path, tiny_vit, tiny_cnn):
    siftlake.ingest(small_lake, create_class_directories(tmp_path / "other", 1, start=9))
    siftlake.embed(small_lake, dataset="photos", encoder=tiny_vit)
    siftlake.embed(small_lake, dataset="other", encoder=tiny_cnn)
    with pytest.raises(SiftlakeError, match="share no encoder"):
        siftlake.search(small_lake, photos / "red/000.png")
    assert len(siftlake.search(small_lake, photos / "red/000.png", dataset="other").matches) == 3
    siftlake.embed(small_lake, dataset="other", encoder=tiny_vit)
    assert len(siftlake.search(small_lake, photos / "red/000.png", n=99).matches) == 15


def test_text_search_uses_its_own_encoder(small_lake, tiny_vit, tmp_path):
    import torch

    model, processor = save_text_model(tmp_path / "siglip", ["red", "blue"])
    active_encoder = siftlake.embed(small_lake, encoder=tiny_vit).encoder
    result = siftlake.search(small_lake, text="Red", text_model=str(tmp_path / "siglip"), n=12)
    images = [Image.open(match.uri) for match in result.matches]
    with torch.no_grad():
        outputs = model(**processor(text="red", images=images, padding="max_length", max_length=8, return_tensors="pt"))
    assert [match.similarity for match in result.matches] == pytest.approx(
        (outputs.image_embeds @ outputs.text_embeds[0]).tolist(), abs=0.02
    )
    assert query_value(small_lake, "SELECT encoder FROM encoders") == active_encoder != result.encoder
    with pytest.raises(SiftlakeError, match="only one"):
        siftlake.search(small_lake, result.matches[0].sample_id, text="red")
