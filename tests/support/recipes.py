"""Runs the example job files with smaller budgets, and generates small data sets in the layouts that they read."""

import json
import re
from pathlib import Path

import numpy as np
from PIL import Image

import siftlake
from tests.support.basics import write_file
from tests.support.videos import write_video

RECIPE_DIRECTORY = Path(__file__).parents[2] / "examples/recipes"
FRAME_COUNT = 60  # at 10 frames per second


def run_recipe(name, directory, *replacements):
    """Run a recipe in `directory` after applying each (pattern, replacement) pair, and assert that it succeeds."""
    text = (RECIPE_DIRECTORY / f"{name}.toml").read_text()
    for pattern, replacement in replacements:
        text, match_count = re.subn(pattern, replacement, text)
        assert match_count, pattern
    result = siftlake.job(None, "run", write_file(directory / "job.toml", text))
    assert [step for step in result.steps if step.status not in ("done", "unchanged")] == []
    return result


def get_movement_codes(number):
    return [1 + (frame // 30 + number) % 2 for frame in range(FRAME_COUNT)]


def write_washing_video(path, number):
    """Movement 2 is movement 1 played backwards, so no single frame distinguishes them."""
    phases = 7 * number + np.cumsum([1 if code == 1 else -1 for code in get_movement_codes(number)])
    spatial_phases = np.arange(48)[None, :, None] / 24 + np.sin(np.arange(48) / 4)[:, None, None] / 8
    channel_phases = np.array([0, 1 / 3, 2 / 3])
    waves = (
        50 * np.sin(2 * np.pi * (spatial_phases - phase / 12)) + 50 * np.sin(2 * np.pi * (channel_phases + phase / 12))
        for phase in phases
    )
    return write_video(path, [(128 + wave).astype(np.uint8) for wave in waves])


def write_movement_json(path, codes):
    labels = [{"is_washing": int(code is not None), "code": code or 0} for code in codes]
    return write_file(path, json.dumps({"is_ring_present": False, "labels": labels}))


def write_movement_table(path, codes, interval_ms=100):
    lines = (f"{interval_ms * index:.3f},{int(code is not None)},{code or 0}\n" for index, code in enumerate(codes))
    return write_file(path, "frame_time,is_washing,movement_code\n" + "".join(lines))


def write_washing_site(root, numbers):
    for number in numbers:
        write_washing_video(root / f"Videos/{number}.mp4", number)
        write_movement_json(root / f"Annotations/Annotator1/{number}.json", get_movement_codes(number))
        write_movement_table(root / f"Annotations/Annotator2/{number}.csv", get_movement_codes(number))
    return root


def create_table_depth(seed=0):
    """Return the depth map of a sloping table at 1 m, in millimetres, with noise and a few missing pixels."""
    rng = np.random.default_rng(seed)
    depth = 1000 + np.arange(120)[:, None] + rng.normal(0, 1.5, (120, 160))
    return np.where(rng.random(depth.shape) < 0.01, 0, depth)


def create_towel_shot(box, colour, seed, spill=0):
    """Return a photo of a towel on the table, and a depth image in which the towel is `spill` pixels larger."""
    left, top, right, bottom = box
    depth = create_table_depth(seed)
    photo = np.full((120, 160, 3), 90, np.uint8)
    photo[top:bottom, left:right] = (
        np.random.default_rng(seed).normal(colour, 6, (bottom - top, right - left, 3)).clip(0, 255)
    )
    depth[top - spill : bottom + spill, left - spill : right + spill] -= 15
    depth[5:12, 5:12] -= 40  # a small distractor object
    return Image.fromarray(photo), create_depth_image(depth)


def create_depth_image(depth):
    return Image.fromarray(depth.clip(0).astype(np.uint16))


def add_random_shading(photo, seed):
    """Darken random blocks of `photo`, so that photos of one class are not near-duplicates of each other."""
    block_gains = np.random.default_rng(seed).uniform(0.6, 1, (12, 16, 1))
    gains = block_gains.repeat(10, axis=0).repeat(10, axis=1)
    return Image.fromarray((np.asarray(photo) * gains).astype(np.uint8))


def write_towel_set(root, numbers):
    """Write towels, and return their label rows. The top view's colour encodes the type; the side view's, the face."""
    for number in numbers:
        for view, colour in (("top", (220, 200 * (number % 2), 20)), ("side", (20, 200 * (number // 2 % 2), 220))):
            photo, depth = create_towel_shot((30 + number % 7, 30, 100 + number, 90), colour, number + 1)
            write_file(root / f"{number:03}_{view}_rgb.png", add_random_shading(photo, number))
            write_file(root / f"{number:03}_{view}_depth.png", depth)
    return [
        (f"{number:03}_top_rgb.png", ("bath", "hand")[number % 2], ("front", "back")[number // 2 % 2])
        for number in numbers
    ]


def write_complex_chip(path, class_index, seed):
    """Write complex speckle with a bright streak, whose orientation encodes the class."""
    rng = np.random.default_rng(seed)
    gain = np.ones((32, 32))
    streak_row = rng.integers(8, 20)
    gain[streak_row : streak_row + 4, 4:28] = 30
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, (np.rot90(gain, class_index) * rng.normal(size=(32, 64)).view(complex)).astype(np.complex64))
    return path
