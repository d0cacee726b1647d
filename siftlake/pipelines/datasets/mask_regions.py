"""Finding and storing the connected regions of mask files, which makes them objects."""

from itertools import batched

from siftlake.errors import InvalidImageError
from siftlake.lake.nested_frames import build_nested_frame
from siftlake.lake.schema import TABLES
from siftlake.lake.writing import Run
from siftlake.parallel import map_in_threads
from siftlake.pipelines.datasets.annotation_loading import load_mask
from siftlake.progress import Progress, ignore_progress, track_progress

MASKS_PER_COMMIT = 2000
NEW_MASKS_QUERY = """
    SELECT DISTINCT mask, _in_lake(mask) AS uri FROM _every_annotation ANTI JOIN _regions USING (mask)
    WHERE current AND task = 'segment' ORDER BY mask"""


def store_mask_regions(run: Run, progress: Progress = ignore_progress) -> dict[str, str]:
    """Store the regions of each current mask that has none yet. Return URI -> reason for the unreadable files."""
    masks = run.get_snapshot().query_frame(NEW_MASKS_QUERY)
    if masks.is_empty():
        return {}
    from siftlake.formats.annotations.regions import find_regions  # defers SciPy

    skipped: dict[str, str] = {}

    def build_row(mask: tuple[str, str]) -> dict[str, object] | None:
        name, uri = mask
        try:
            return {"mask": name, "regions": [tuple(region) for region in find_regions(load_mask(uri))]}
        except InvalidImageError as error:
            skipped[uri] = str(error)
            return None

    rows = track_progress(map_in_threads(build_row, masks.iter_rows()), "Finding mask regions", len(masks), progress)
    for batch in batched(filter(None, rows), MASKS_PER_COMMIT):
        run.write("regions", build_nested_frame(batch, TABLES["regions"]))
    return skipped
