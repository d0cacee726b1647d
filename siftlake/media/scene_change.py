"""Scene change detection for a fixed camera, tolerant of sensor noise and exposure drift."""

import cv2
import numpy as np

from siftlake.arrays import Pixels
from siftlake.media.measurements import shrink_image

GRID_SIZE = 64
CELL_CHANGE_THRESHOLD = 14  # levels of 255 in any channel, after exposure drift is subtracted
MIN_CHANGED_CELLS = 6  # more than a timestamp overlay changes; an object 1/20 of the frame's width covers 10
MAX_EXPOSURE_DRIFT = 24  # levels; a larger shift is a change of lighting


class SceneChangeDetector:
    """Compares each frame with a reference: the last frame in which a change was detected."""

    def __init__(self) -> None:
        self._reference_cells: np.ndarray | None = None

    def detect_change(self, rgb: Pixels) -> bool:
        """Return whether `rgb` differs from the reference, and if so replace it. Gradual changes thus accumulate."""
        reduced = shrink_image(rgb, 4 * GRID_SIZE)
        cells = cv2.resize(reduced, (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_AREA).astype(np.int16)
        if self._reference_cells is not None:
            difference = cells - self._reference_cells
            drift = np.median(difference, axis=(0, 1)).clip(-MAX_EXPOSURE_DRIFT, MAX_EXPOSURE_DRIFT)
            is_changed = np.abs(difference - drift).max(axis=2) > CELL_CHANGE_THRESHOLD
            if is_changed.sum() < MIN_CHANGED_CELLS:
                return False
        self._reference_cells = cells
        return True
