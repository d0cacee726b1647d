"""`fill` with a tiny untrained diffusion model. At a low strength, its images pass the real filter."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import siftlake
from siftlake import SiftlakeError
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.issue_review import build_review_items, load_open_issues
from siftlake.dashboards.writes.log import apply_write
from siftlake.dashboards.writes.schema import WriteRequest
from siftlake.lake.store import Lake
from siftlake.pipelines.synthetic import diffusion, fill, method_trial, writer
from siftlake.synthetic.filtering import SyntheticImageFilter
from siftlake.synthetic.fine_tuning import DiffusionFineTuningModule
from siftlake.synthetic.trial import TrialScore
from siftlake.training.trainers import head_retraining
from tests.support.basics import COLOURS, create_image, query_rows, query_value, read_all_files, write_file
from tests.support.diffusion_models import save_pixel_model
from tests.support.learnable_sets import create_scene, write_detection_set

FILL_SAMPLES = "fills JOIN samples ON id = sample_id"
SOURCE_IDS_QUERY = "SELECT unnest(sources) FROM fills"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_pixel_model(tmp_path_factory.mktemp("diffusion"))


@pytest.fixture(autouse=True)
def _shorten_fine_tuning(monkeypatch):
    monkeypatch.setattr(diffusion, "FULL_FINE_TUNING_EPOCHS", 0.2)
    monkeypatch.setattr(diffusion, "LORA_STEPS", 2)


@pytest.fixture(scope="module")
def _imbalanced_lake_template(tmp_path_factory, tiny_vit):
    root = tmp_path_factory.mktemp("imbalanced")
    for class_index, (colour, train_count) in enumerate({"red": 30, "green": 30, "blue": 6}.items()):
        for number in range(train_count + 8):
            split = "train" if number < train_count else "val" if number % 2 else "test"
            image = create_image(100 * class_index + number, colour)
            write_file(root / "images" / split / colour / f"{number}.png", image)
    siftlake.ingest(root / "lake", root / "images", labels="folders")
    siftlake.embed(root / "lake", encoder=tiny_vit, precision="fp32")
    return root / "lake"


@pytest.fixture
def imbalanced_lake(_imbalanced_lake_template, lake):
    """30 red, 30 green and 6 blue training images."""
    return shutil.copytree(_imbalanced_lake_template, lake)


def stub_generated_images(monkeypatch, colour):
    """Replace each generated image with a new image of `colour`."""
    seeds = itertools.count(5000)
    monkeypatch.setattr(diffusion, "restore_detail", lambda *_: np.asarray(create_image(next(seeds), colour)))


def stub_filter(monkeypatch):
    """Reject only the last image of each batch, so that images of another colour reach the ratio evaluation."""

    def find_rejection_reasons(self, embeddings, source_embeddings, class_index):
        return [None] * (len(embeddings) - 1) + ["outlier"]

    monkeypatch.setattr(SyntheticImageFilter, "find_rejection_reasons", find_rejection_reasons)


def count_synthetic_samples(lake):
    return query_value(lake, "SELECT count(*) FROM samples WHERE synthetic")


@pytest.mark.parametrize(("reason", "strength", "colour"), [("copy", 0.001, None), ("drifted", None, "red")])
def test_the_filter_rejects_copies_and_images_of_another_class(
    imbalanced_lake, model, monkeypatch, reason, strength, colour
):
    if colour:
        stub_generated_images(monkeypatch, colour)
    result = siftlake.fill(imbalanced_lake, model=model, strength=strength, share=1)
    assert [(row.label, row.passed, row.dropped) for row in result.classes] == [("blue", 0, {reason: 24})]
    assert (result.used, result.report, count_synthetic_samples(imbalanced_lake)) == (0, None, 0)
    assert query_rows(imbalanced_lake, "SELECT status, count(*) FROM fills GROUP BY 1") == [(reason, 24)]


def test_harmful_fills_are_unused_and_leave_no_sample(imbalanced_lake, model, monkeypatch):
    stub_generated_images(monkeypatch, "red")
    stub_filter(monkeypatch)
    result = siftlake.fill(imbalanced_lake, model=model, method="interpolate", per_class=30)
    assert [row.share for row in result.shares] == [0, 0.1, 0.25, 0.5, 1]
    assert result.shares[-1].high < 0
    assert (result.share, result.used, result.classes[0].passed) == (0, 0, 24)
    assert count_synthetic_samples(imbalanced_lake) == 0
    assert {status for (status,) in query_rows(imbalanced_lake, "SELECT status FROM fills")} == {"unused", "outlier"}
    assert siftlake.train(imbalanced_lake).trained_on == 66
    assert Path(result.report).read_text().count("fill, not used") == 8


def test_helpful_fills_are_used(imbalanced_lake, model, monkeypatch, tmp_path):
    """The blue class of val also contains pale green images. In training, only the fills look like those."""
    lake = imbalanced_lake
    monkeypatch.setitem(COLOURS, "pale", (0.5, 1, 0.5))
    for number in range(12):
        write_file(tmp_path / f"more/val/blue/p{number}.png", create_image(900 + number, "pale"))
    siftlake.ingest(lake, tmp_path / "more", labels="folders", dataset="images")
    siftlake.embed(lake, precision="fp32")
    stub_generated_images(monkeypatch, "pale")
    stub_filter(monkeypatch)
    result = siftlake.fill(lake, model=model, method="interpolate")
    assert result.share > 0
    assert siftlake.train(lake).synthetic == result.used == query_value(lake, f"SELECT count(*) FROM {FILL_SAMPLES}")


@pytest.mark.parametrize(("minutes", "generated_count"), [(10, 48), (1e-6, 18)])
def test_a_failed_trial_ends_the_run_without_a_fill(imbalanced_lake, model, monkeypatch, minutes, generated_count):
    stub_generated_images(monkeypatch, "blue")
    result = siftlake.fill(imbalanced_lake, model=model, minutes=minutes)
    assert [(score.method, score.generated) for score in result.trial] == [("img2img", generated_count)]
    assert (result.method, result.used) == (None, 0)
    assert query_value(imbalanced_lake, "SELECT count(*) FROM fills") == 0


def test_the_trial_selects_the_method_and_augment_needs_no_model(imbalanced_lake, monkeypatch):
    def score_methods(self, methods, generator, budget):
        return [TrialScore(method.name, 1, 0.5, 0.1, 0, 1, float(method.name == "augment")) for method in methods]

    monkeypatch.setattr(method_trial.MethodTrial, "score_methods", score_methods)
    monkeypatch.setattr(diffusion, "DiffusionModel", None)
    result = siftlake.fill(imbalanced_lake, per_class=60)
    assert (result.method, result.share, len(result.shares)) == ("augment", 1, 5)
    query = f"SELECT DISTINCT method, model FROM {FILL_SAMPLES}"
    assert query_rows(imbalanced_lake, query) == [("augment", None)]
    query = "SELECT count(DISTINCT content_hash) FROM samples JOIN labels ON id = sample_id WHERE label = 'blue'"
    assert query_value(imbalanced_lake, f"{query} AND split = 'train'") == 60


def test_a_fill_is_recorded_is_not_audited_and_is_invalidated_with_its_source(imbalanced_lake, model):
    lake = imbalanced_lake
    files_before = read_all_files(lake)
    plan = siftlake.fill(lake, dry_run=True, model="never loaded")
    assert [(row.label, row.real, row.lacking) for row in plan.classes] == [("blue", 6, 16)]
    result = siftlake.fill(lake, model=model, method="interpolate", share=1)
    assert (result.used, result.classes[0].dropped) == (16, {})
    assert files_before.items() <= read_all_files(lake).items()
    columns = "synthetic, split, width, height, method, len(sources), settings->>'steps'"
    expected_row = (True, "train", 96, 72, "interpolate", 2, "2")
    assert query_rows(lake, f"SELECT DISTINCT {columns} FROM {FILL_SAMPLES}") == [expected_row]
    directories_query = f"SELECT DISTINCT parse_dirpath(path) FROM samples WHERE id IN ({SOURCE_IDS_QUERY})"
    assert query_rows(lake, directories_query) == [("train/blue",)]
    assert siftlake.audit(lake).samples == 90
    assert siftlake.check(lake).ok

    (relabelled_id,), (excluded_id,) = query_rows(lake, f"SELECT DISTINCT * FROM ({SOURCE_IDS_QUERY}) LIMIT 2")
    siftlake.annotate(lake, "ann", labels={relabelled_id: "red"})
    siftlake.skip(lake, [excluded_id], unusable=True)
    has_invalid_source = f"list_has_any(sources, ['{relabelled_id}', '{excluded_id}'])"
    valid_count = query_value(lake, f"SELECT count(*) FROM {FILL_SAMPLES} WHERE NOT {has_invalid_source}")
    assert 0 < valid_count == siftlake.train(lake).synthetic < 16

    reader = CachedReader(Lake.open(lake))
    reader.refresh()
    view = DatasetView(reader, "images", "default")
    open_issues = load_open_issues(view).filter(kind="synthetic")
    issues = build_review_items(view, open_issues, len(open_issues))
    assert [sample["synthetic"] for sample in issues[0]["candidates"] + issues[0]["related"]] == [True, False, False]
    for action, sample_id in zip(("dismiss", "accept"), open_issues["id"], strict=False):
        fields = {"dataset": "images", "label_set": "default", "annotator": "ann", "kind": "synthetic"}
        fields |= {"samples": [sample_id], "issues": [sample_id], "version": len(reader.refresh())}
        apply_write(reader, WriteRequest(request_id=action, action=action, **fields))
    reader.refresh()
    assert len(load_open_issues(view).filter(kind="synthetic")) == len(issues) - 2

    siftlake.split(lake, redraw=True, val=0.4, test=0.4)
    leak_query = f"""
        SELECT count(*) FROM {FILL_SAMPLES}
        WHERE split <> 'excluded' AND list_has_any(sources, (SELECT list(id) FROM samples WHERE split <> 'train'))"""
    assert query_value(lake, leak_query) == 0
    assert query_value(lake, f"SELECT count(*) FROM {FILL_SAMPLES} WHERE split IN ('val', 'test')") == 0
    siftlake.undo(lake, result.run)
    assert query_value(lake, "SELECT count(*) FROM samples") == 90


def test_an_interrupted_run_resumes_and_replaces_the_previous_fills(imbalanced_lake, model, monkeypatch):
    def interrupt_generation(step, done, total):
        if step == "Generating images":
            raise KeyboardInterrupt

    lake = imbalanced_lake
    previous_result = siftlake.fill(lake, model=model, share=0.5)
    options = {"model": model, "method": "lora", "strength": 0.1, "per_class": 32, "share": 1}
    monkeypatch.setattr(writer, "COMMIT_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        siftlake.fill(lake, progress=interrupt_generation, **options)
    assert count_synthetic_samples(lake) == previous_result.used == 8
    monkeypatch.setattr(DiffusionFineTuningModule, "forward", None)  # the adapters must come from their checkpoints
    result = siftlake.fill(lake, **options)
    assert result.classes[0].used == 26
    query = f"SELECT count(DISTINCT seed), list(DISTINCT fills.run) FROM {FILL_SAMPLES}"
    assert query_rows(lake, query) == [(result.used, [result.run])]
    assert siftlake.check(lake).ok


@pytest.mark.long
def test_boxes_remain_valid_after_inpainting_and_restyling(lake, tmp_path, tiny_vit, model, monkeypatch):
    monkeypatch.setattr(head_retraining, "STEPS_PER_RUN", 1)
    siftlake.ingest(lake, write_detection_set(tmp_path / "real", 15))
    siftlake.ingest(lake, write_detection_set(tmp_path / "renders", 5), dataset="renders", synthetic=True)
    render_splits = query_rows(lake, "SELECT DISTINCT split FROM samples WHERE synthetic ORDER BY 1")
    assert render_splits == [("excluded",), ("train",)]
    for dataset in ("real", "renders"):
        siftlake.embed(lake, dataset=dataset, encoder=tiny_vit, precision="fp32")
    with pytest.raises(SiftlakeError, match="keep boxes"):
        siftlake.fill(lake, dataset="real", method="img2img")
    noisy_result = siftlake.fill(lake, dataset="real", model=model, method="inpaint", per_class=10)
    assert [(row.passed, row.dropped) for row in noisy_result.classes] == [(0, {"outlier": 5})] * 2

    base_options = {"dataset": "real", "model": model, "strength": 0.02}
    monkeypatch.setattr(fill, "MIN_RARE_VAL_IMAGES", 1)
    assert len(siftlake.fill(lake, per_class=10, **base_options).shares) == 5
    for options in ({"per_class": 10, "method": "inpaint"}, {"restyle": "renders"}):
        assert siftlake.fill(lake, share=1, **base_options, **options).used
        query = "SELECT f.sample_id, f.uri, path FROM fills f JOIN samples ON id = sources[1] WHERE status = 'used'"
        for sample_id, uri, source_path in query_rows(lake, query):
            source_pixels, boxes = create_scene(int(source_path[-7:-4]))
            boxes_query = f"SELECT label, x1, y1, x2, y2 FROM boxes WHERE sample_id = '{sample_id}' ORDER BY x1"
            assert query_rows(lake, boxes_query) == boxes
            is_unchanged = (np.asarray(Image.open(uri)) == source_pixels).all(axis=2)
            assert not is_unchanged.all()
            assert all(is_unchanged[y1:y2, x1:x2].all() for _, x1, y1, x2, y2 in boxes) == ("per_class" in options)


def test_invalid_requests_name_their_cause(imbalanced_lake, _labelled_lake_template, tmp_path):
    imported_embeddings_lake = shutil.copytree(_labelled_lake_template, tmp_path / "other")
    for lake, options, expected_message in [
        (imbalanced_lake, {"model": str(tmp_path)}, "Could not load the diffusion model"),
        (imbalanced_lake, {"strength": 2}, "at most 1"),
        (imbalanced_lake, {"method": "paste"}, "needs boxes or masks"),
        (imbalanced_lake, {"method": "augment", "steps": 2}, "uses no diffusion model"),
        (imbalanced_lake, {"per_class": 10**6}, "Lower --per-class"),
        (imbalanced_lake, {"restyle": "nope"}, "no data set"),
        (imported_embeddings_lake, {"per_class": 99}, "cannot be embedded"),
    ]:
        with pytest.raises(SiftlakeError, match=expected_message):
            siftlake.fill(lake, **options)
    assert query_value(imbalanced_lake, "SELECT count(*) FROM fills") == 0
