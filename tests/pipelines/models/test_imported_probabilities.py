"""An imported classifier works like a trained one in `evaluate`, `select` and `matches`, from every table layout."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import siftlake
from siftlake import SiftlakeError
from tests.support.basics import get_labels_by_path, query_rows, query_value, read_all_files, write_file
from tests.support.clustered_lake import CLASS_NAMES, add_images, list_images_in_split

NAMES = [f"{number:03}.png" for number in range(240)]
TARGETS = np.arange(240) % 3
PROBABILITIES = np.random.default_rng(0).dirichlet([1, 1, 1], 240) * 0.8 + 0.2 * np.eye(3)[TARGETS]


def create_frame(headers, values=PROBABILITIES):
    return pl.DataFrame(values, headers, orient="row").with_columns(file=pl.Series(NAMES))


def test_every_layout_gives_the_same_predictions(labelled_lake, tmp_path):
    create_frame(["Ant", "bee", "cow"]).with_columns(label=pl.lit("x"), fold=3).write_csv(tmp_path / "a.csv")
    sources = {
        "csv": tmp_path / "a.csv",
        "prefixed": create_frame(["prob_cow", "prob_bee", "prob_ant"], 100 * PROBABILITIES[:, ::-1]),
        "numbered": create_frame(["0", "1", "2"]),
        "lists": pl.DataFrame({"path": NAMES, "probabilities": PROBABILITIES.tolist()}),
        "long": create_frame(CLASS_NAMES).unpivot(index="file", variable_name="label", value_name="score"),
        "arrays": dict(zip(NAMES, PROBABILITIES, strict=True)),
    }
    labels = get_labels_by_path(labelled_lake)
    for name, source in sources.items():
        assert not siftlake.import_predictions(labelled_lake, source, model=name).unmatched_classes
    query = "SELECT model, label, confidence FROM all_predictions JOIN samples ON id = sample_id ORDER BY path"
    all_predictions = siftlake.sql(labelled_lake, query)
    for name in sources:
        predicted = all_predictions.filter(model=name)
        assert predicted["label"].to_list() == [CLASS_NAMES[index] for index in PROBABILITIES.argmax(axis=1)], name
        assert predicted["confidence"].to_numpy() == pytest.approx(PROBABILITIES.max(axis=1))
    assert get_labels_by_path(labelled_lake) == labels

    rows = list_images_in_split(labelled_lake, "test")
    score = siftlake.evaluate(labelled_lake, model="prefixed").score
    assert score.accuracy == (PROBABILITIES.argmax(axis=1) == TARGETS)[rows].mean()
    assert score.auroc == pytest.approx(roc_auc_score(TARGETS[rows], PROBABILITIES[rows], multi_class="ovr"))
    wrong_count = int((PROBABILITIES.argmax(axis=1) != TARGETS).sum())
    assert query_rows(
        labelled_lake, "SELECT outcome, count(*) FROM matches WHERE model = 'csv' GROUP BY 1 ORDER BY 1"
    ) == [
        ("false_negative", wrong_count),
        ("false_positive", wrong_count),
        ("true_positive", 240 - wrong_count),
    ]


def test_values_that_are_not_probabilities_store_nothing(labelled_lake, tmp_path):
    files = read_all_files(labelled_lake)
    for content, message in (
        ("file,ant,bee,cow\n000.png,2.1,-0.3,0.5\n", "Apply softmax"),
        ("file,ant,bee,cow\n000.png,0.2,0.3,0.5\n001.png,0.2,0.3,0.5\n002.png,0.2,0.", "row 4"),
        ("file,ant,bee,cow\n000.png,0.2,0.3,0.5\n000.png,0.5,0.3,0.2\n", "two different predictions"),
        ("file,0,1\n000.png,0.2,0.8\n", "Pass --classes"),
        ("file,label\n000.png,ant\n", "has no predictions"),
    ):
        with pytest.raises(SiftlakeError, match=message):
            siftlake.import_predictions(labelled_lake, write_file(tmp_path / "a.csv", content), model="m")
    assert read_all_files(labelled_lake) == files


def test_only_a_trained_model_or_the_option_replaces_a_trained_model(labelled_lake):
    def get_current_id():
        return query_value(labelled_lake, "SELECT id FROM models WHERE current")

    frame = create_frame(CLASS_NAMES)
    siftlake.import_predictions(labelled_lake, frame, model="first")
    with pytest.raises(SiftlakeError, match="may have been trained on val"):
        siftlake.accept(labelled_lake)
    trained = siftlake.train(labelled_lake, minutes=0).model
    assert (
        siftlake.import_predictions(labelled_lake, frame, model="second").current_model == get_current_id() == trained
    )
    assert query_value(labelled_lake, f"SELECT count(DISTINCT sample_id) FROM matches WHERE model = '{trained}'") == 240
    siftlake.import_predictions(labelled_lake, frame, model="second", current=True)
    assert get_current_id() == "second"
    assert "--current replaced" in siftlake.report(labelled_lake).decisions["classify"]


def test_audit_flags_the_labels_that_the_model_contradicts(labelled_lake):
    values = np.eye(3)[TARGETS]
    values[7] = [0.97, 0.02, 0.01]
    siftlake.import_predictions(labelled_lake, create_frame(CLASS_NAMES, values), model="m")
    siftlake.audit(labelled_lake)
    query = "SELECT path, suggestion FROM issues JOIN samples ON id = sample_id WHERE kind = 'model_disagrees'"
    assert query_rows(labelled_lake, query) == [("007.png", "ant")]


def test_select_picks_and_suggests_by_the_named_model(lake, tmp_path):
    add_images(lake, tmp_path / "images", 60)
    uncertain_names = NAMES[:60:4]
    rows = [(name, 0.51 if name in uncertain_names else 0.99) for name in NAMES[:60]]
    frame = pl.DataFrame(rows, ["file", "confidence"], orient="row").with_columns(prediction=pl.lit("bee"))
    siftlake.import_predictions(lake, frame, model="named", classes=["ant", "bee"])
    siftlake.import_predictions(lake, dict.fromkeys(NAMES[:60], (1, 0)), model="current", classes=["ant", "bee"])
    picks = siftlake.select(lake, 6, model="named", strategy="margin").picks
    assert {pick.path for pick in picks} <= set(uncertain_names)
    assert query_rows(lake, "SELECT DISTINCT suggestion, confidence FROM queue") == [("bee", 0.51)]


def test_tag_probabilities_are_independent(small_lake, tmp_path):
    paths = [path for (path,) in query_rows(small_lake, "SELECT path FROM samples")]
    siftlake.annotate(small_lake, "ann", tags={path: ["wet", "dark"] for path in paths})
    frame = pl.DataFrame({"file": paths}).with_columns(wet=0.9, dark=0.6)
    siftlake.import_predictions(small_lake, frame, model="strict", task="tag", threshold=0.7)
    siftlake.import_predictions(small_lake, frame, model="default", task="tag")
    result = siftlake.evaluate(small_lake, model=["strict", "default"])
    assert (result.baseline.score.macro_f1, result.score.macro_f1) == (0.5, 1)
    assert {row.name: row.difference for row in result.comparison.classes} == {"wet": 0, "dark": 1}
