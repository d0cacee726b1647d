"""Seeded images of glyphs, with and without an orientation."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def draw_glyph(glyph, side, angle=0, mirrored=False):
    """Return a boolean (side, side) mask of a character, of `arrow`, or of `ellipse`."""
    image = Image.new("L", (96, 96))
    draw = ImageDraw.Draw(image)
    if glyph == "arrow":
        draw.polygon([(20, 42), (55, 42), (55, 28), (78, 48), (55, 68), (55, 54), (20, 54)], fill=255)
    elif glyph == "ellipse":
        draw.ellipse((20, 30, 76, 66), fill=255)
    else:
        draw.text((48, 48), glyph, 255, ImageFont.load_default(64), "mm", stroke_width=1)
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else image
    image = image.rotate(angle, Image.Resampling.BILINEAR)
    return np.asarray(image.crop(image.getbbox()).resize((side, side), Image.Resampling.BILINEAR)) > 127


# Name -> function from a generator and a class id, 0 or 1, to the arguments of `draw_glyph` other than `side`.
GLYPH_PAIRS = {
    "6 and 9": lambda rng, class_id: {"glyph": "69"[class_id], "angle": rng.uniform(-10, 10)},
    "b and d": lambda rng, class_id: {"glyph": "bd"[class_id], "angle": rng.uniform(-10, 10)},
    "p and q": lambda rng, class_id: {"glyph": "pq"[class_id], "angle": rng.uniform(-10, 10)},
    "east and west": lambda rng, class_id: {"glyph": "arrow", "angle": 180 * class_id + rng.uniform(-20, 20)},
    "north and south": lambda rng, class_id: {"glyph": "arrow", "angle": 90 + 180 * class_id + rng.uniform(-20, 20)},
    "chiral": lambda rng, class_id: {"glyph": "F", "angle": rng.uniform(0, 360), "mirrored": bool(class_id)},
    "unoriented": lambda rng, class_id: {"glyph": ("ellipse", "arrow")[class_id], "angle": rng.uniform(0, 360)},
}


def draw_scene(pair, seed, class_ids=(0, 1), shuffle=True):
    """Return a noisy image with one glyph per class id side by side, its boxes as in `tasks`, and its mask."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(60, 120, (64, 64 * len(class_ids), 3), np.uint8)
    mask, boxes = np.zeros(pixels.shape[:2], np.int16), []
    for column, class_id in enumerate(rng.permutation(class_ids) if shuffle else class_ids):
        side = int(rng.integers(24, 40))
        x, y = 64 * column + int(rng.integers(65 - side)), int(rng.integers(65 - side))
        glyph = draw_glyph(side=side, **GLYPH_PAIRS[pair](rng, class_id))
        pixels[y : y + side, x : x + side][glyph] = rng.integers(170, 256, 3)
        mask[y : y + side, x : x + side][glyph] = 1 + class_id
        boxes.append([x, y, x + side, y + side, class_id, 0])
    return pixels, np.array(boxes, np.float32), mask


def generate_examples(task, pair, count, seed=0, shuffle=True):
    """Yield tuples of image, ground truth and group id. Class 0 of a mask is the background."""
    for index in range(count):
        if task == "classify":
            yield draw_scene(pair, [seed, index], [index % 2])[0], index % 2, index
        else:
            pixels, boxes, mask = draw_scene(pair, [seed, index], shuffle=shuffle)
            yield pixels, boxes if task == "detect" else mask, index
