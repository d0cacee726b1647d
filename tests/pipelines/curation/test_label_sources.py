import numpy as np
import polars as pl

import siftlake
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.pipelines.curation.label_sources import LabelSources
from siftlake.pipelines.datasets.dataset_scope import load_samples
from siftlake.pipelines.models.loading import find_model
from tests.support.clustered_lake import CLASS_NAMES, import_labels, list_images_in_split, query_image_numbers

FLAGGED_QUERY = "SELECT sample_id FROM issues WHERE kind = 'label'"
FILE_NAMES = [f"{number:03}.png" for number in range(240)]


def test_earlier_encoder_and_imported_predictions_are_evidence(labelled_lake, tmp_path):
    mislabelled = list_images_in_split(labelled_lake, "train")[:9]
    import_labels(labelled_lake, {number: number + 1 for number in mislabelled}, "errors.csv")
    np.savez(tmp_path / "random.npz", names=FILE_NAMES, vectors=np.random.default_rng(0).normal(size=(240, 32)))
    siftlake.embed(labelled_lake, encoder=tmp_path / "random.npz")
    probabilities = 0.02 + 0.94 * np.eye(3)[np.arange(240) % 3]
    columns = {name: probabilities[:, CLASS_NAMES.index(name)] for name in reversed(CLASS_NAMES)}
    pl.DataFrame({"file": FILE_NAMES, **columns}).write_csv(tmp_path / "predictions.csv")
    siftlake.import_predictions(labelled_lake, tmp_path / "predictions.csv", model="folds")

    (note,) = (note for note in siftlake.audit(labelled_lake, model="folds").notes if "also used" in note)
    assert "the embeddings of" in note
    assert "the predictions of folds" in note
    assert query_image_numbers(labelled_lake, FLAGGED_QUERY) == set(mislabelled)


def test_predictions_for_training_samples_are_not_evidence(labelled_lake):
    result = siftlake.train(labelled_lake)
    siftlake.predict(labelled_lake)
    lake = Lake.open(labelled_lake)
    snapshot = Snapshot(lake, read_runs(lake), result.dataset)
    samples = load_samples(snapshot, "default")
    sources = LabelSources(snapshot, samples, [], find_model(snapshot, result.run, None, "default", "cpu"))

    predictions = sources.load_predictions(np.arange(240), CLASS_NAMES[::-1])
    is_held_out = samples["split"] != "train"
    assert predictions.any(axis=1).tolist() == is_held_out.to_list()
    predicted_labels = pl.Series(CLASS_NAMES[::-1])[predictions.argmax(axis=1)]
    assert (predicted_labels == samples["label"]).filter(is_held_out).all()
    assert sources.load_predictions(np.arange(240), [*CLASS_NAMES, "dog"]) is None
