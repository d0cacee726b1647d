"""Training curves in TensorBoard's format and in MLflow."""

import struct

import pytest

import siftlake
from siftlake import SiftlakeError
from tests.support.basics import query_value, write_file
from tests.support.learnable_sets import write_detection_set


def read_scalars(event_file):
    from tensorboardX.proto.event_pb2 import Event

    content, scalars = event_file.read_bytes(), {}
    while content:  # a record is a length, a checksum, an event and another checksum
        (length,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        for value in event.summary.value:
            scalars.setdefault(value.tag, []).append((event.step, value.simple_value))
    return scalars


def test_both_loggers_get_the_curves_of_the_result(lake, tmp_path, tiny_cnn, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    siftlake.ingest(lake, write_detection_set(tmp_path / "set", 20))
    options = {"encoder": tiny_cnn, "epochs": 4, "size": 64, "batch": 4, "flips": False}
    with pytest.raises(SiftlakeError, match="Could not start logging"):
        siftlake.train(lake, **options, tensorboard=write_file(tmp_path / "file", ""))
    assert query_value(lake, "SELECT count(*) FROM models") == 0

    uri = (tmp_path / "mlruns").as_uri()
    result = siftlake.train(lake, **options, tensorboard=tmp_path / "logs", mlflow=uri)
    expected = pytest.approx([row["val"] for row in result.stages[0].curve], abs=1e-6)
    (event_file,) = (tmp_path / "logs" / result.run).glob("events.*")
    scalars = read_scalars(event_file)
    steps, scores = zip(*scalars["1_fitting_every_layer/val"], strict=True)
    assert (list(scores), steps[-1], list(steps)) == (expected, 100, sorted(steps))
    assert min(loss for _, loss in scalars["1_fitting_every_layer/loss"]) > 0

    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("set").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["epochs"]) == (result.run, "FINISHED", "4")
    assert [
        metric.value for metric in client.get_metric_history(run.info.run_id, "1_fitting_every_layer/val")
    ] == expected
