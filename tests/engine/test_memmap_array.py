import numpy as np

from siftlake.engine.memmap_array import load_or_write_rows


def test_file_is_rewritten_only_if_incomplete(tmp_path):
    path = tmp_path / "rows.raw"
    rows = [(index, np.full((2, 3), index, np.uint8)) for index in (4, 7, 9)]
    load_or_write_rows(path, rows)
    reopened = load_or_write_rows(path, [])
    assert (reopened.source_indices, reopened[[2, 0]][:, 0, 0].tolist()) == ([4, 7, 9], [9, 4])
    path.write_bytes(b"short")
    assert load_or_write_rows(path, rows[:1]).source_indices == [4]
