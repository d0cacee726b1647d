"""Divides videos into scenes: ranges of frames with similar embeddings."""

import numpy as np

from siftlake.arrays import Floats, Ints

SCENE_CUT_RATIO = 0.5  # of the mean cosine distance between two frames of the video


def detect_scenes(vectors: Floats, videos: list[Ints]) -> Ints:
    """Return a scene id for each row of `vectors`, (n, dim).

    `videos` holds the rows of each video in time order; any other row is a scene of its own. A scene ends when a frame
    is far from the scene's first frame, so gradual change also ends it.
    """
    scenes = np.arange(len(vectors))
    for rows in videos:
        frames = vectors[rows]
        mean = frames.mean(axis=0)
        min_similarity = 1 - SCENE_CUT_RATIO * (1 - mean @ mean)
        scene_start = 0
        for index in range(len(rows)):
            is_same_scene = frames[index] @ frames[scene_start] >= min_similarity
            if not is_same_scene:
                scene_start = index
            scenes[rows[index]] = rows[scene_start]
    return scenes
