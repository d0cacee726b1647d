"""Frames in which textured squares move over a still background, with their true boxes and masks."""

import cv2
import numpy as np
from PIL import Image

from tests.support.basics import write_file

WIDTH, HEIGHT, SIDE = 160, 96, 24
CLASS_NAMES = ["background", "square"]


def create_texture(seed, width, height, low=0, high=255):
    blocks = np.random.default_rng(seed).integers(low, high, (height // 6, width // 6, 3), np.uint8)
    return cv2.resize(blocks, (width, height))


def draw_frame(corners, scene=0):
    """Return the pixels and the mask of a frame with a square at each top left corner of `corners`."""
    pixels = np.pad(create_texture(scene, WIDTH, HEIGHT, 0, 110), ((SIDE, SIDE), (SIDE, SIDE), (0, 0)))
    mask = np.zeros(pixels.shape[:2], np.uint8)
    for index, (x, y) in enumerate(corners):
        if -SIDE < x < WIDTH:
            region = np.s_[y + SIDE : y + 2 * SIDE, x + SIDE : x + 2 * SIDE]
            pixels[region], mask[region] = create_texture(100 + index, SIDE, SIDE, 120), 1
    return pixels[SIDE:-SIDE, SIDE:-SIDE].copy(), mask[SIDE:-SIDE, SIDE:-SIDE].copy()


def get_corners(index):
    """Two squares that move in opposite directions."""
    return [(10 + 4 * index, 10), (120 - 3 * index, 60)]


def create_boxes(corners):
    return [{"label": "square", "x1": x, "y1": y, "x2": x + SIDE, "y2": y + SIDE} for x, y in corners]


def write_frames(directory, indices, scene=0):
    for index in indices:
        write_file(directory / f"{index}.png", Image.fromarray(draw_frame(get_corners(index), scene)[0]))
    return directory
