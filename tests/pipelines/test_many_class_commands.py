"""The commands that fit a model, on a lake with more than 200 classes."""

import numpy as np
from PIL import Image

import siftlake
from tests.support.basics import create_clustered_vectors, query_rows, write_file

CLASS_COUNT, SAMPLE_COUNT = 210, 210 * 7


def test_train_evaluate_and_audit_are_accurate_with_many_classes(lake, tmp_path):
    rng, names = np.random.default_rng(0), [f"{index:04}.png" for index in range(SAMPLE_COUNT)]
    for name in names:
        write_file(tmp_path / "images" / name, Image.fromarray(rng.integers(0, 256, (16, 16), np.uint8)))
    vectors, labels = create_clustered_vectors(SAMPLE_COUNT, CLASS_COUNT, dim=384, noise=0.8)
    np.savez(tmp_path / "vectors.npz", names=names, vectors=vectors)
    labels[:10] = labels[:10][::-1].copy()
    table = "".join(f"{name},class{label}\n" for name, label in zip(names, labels, strict=True))
    siftlake.ingest(lake, tmp_path / "images")
    siftlake.embed(lake, encoder=tmp_path / "vectors.npz")
    siftlake.label(lake, write_file(tmp_path / "labels.csv", "file,label\n" + table))

    score = siftlake.train(lake, minutes=0).scores["test"]
    assert score.accuracy > 0.95
    assert score.confusion == []
    assert np.trace(siftlake.evaluate(lake).score.confusion) == round(score.accuracy * score.samples)

    siftlake.audit(lake)
    flagged = query_rows(
        lake, "SELECT path FROM issues JOIN samples ON id = sample_id WHERE kind = 'label' ORDER BY path"
    )
    assert [path for (path,) in flagged] == names[:10]
