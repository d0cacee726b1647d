"""`python fasteners.py`: renders the detection tutorial's data to the working directory.

`fasteners/` gets images of washers, nuts and bolts with a COCO file, and `new/` gets three images without boxes.
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

CLASSES = ("washer", "nut", "bolt")
IMAGE_COUNT = 150
NEW_IMAGE_COUNT = 3
SIDE = 224
CELL_SIDE = SIDE // 3  # each object lies in its own cell of a 3 x 3 grid


def render_part(label: str, rng: random.Random) -> Image.Image:
    """Return the part's silhouette at a random size and angle, cropped to its bounding box."""
    mask = Image.new("L", (100, 100))
    draw = ImageDraw.Draw(mask)
    if label == "bolt":
        draw.rectangle((30, 8, 70, 28), fill=255)
        draw.rectangle((41, 28, 59, 94), fill=255)
    else:
        draw.regular_polygon((50, 50, 44), 6 if label == "nut" else 60, fill=255)
        draw.circle((50, 50), 18, fill=0)
    size = rng.randint(44, CELL_SIDE - 4)
    mask = mask.rotate(rng.uniform(0, 360), Image.Resampling.BICUBIC).resize((size, size))
    return mask.crop(mask.getbbox())


def render_scene(seed: int) -> tuple[Image.Image, list[dict]]:
    """Return an image and its COCO annotations."""
    rng = random.Random(seed)
    background = bytes(rng.randint(30, 100) for _ in range(5 * 5 * 3))
    image = Image.frombytes("RGB", (5, 5), background).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    annotations = []
    for cell in rng.sample(range(9), rng.randint(2, 5)):
        class_index = rng.randrange(len(CLASSES))
        mask = render_part(CLASSES[class_index], rng)
        x = cell % 3 * CELL_SIDE + rng.randint(0, CELL_SIDE - mask.width)
        y = cell // 3 * CELL_SIDE + rng.randint(0, CELL_SIDE - mask.height)
        image.paste((rng.randint(150, 235),) * 3, (x, y), mask)
        annotations.append({"image_id": seed, "category_id": class_index, "bbox": [x, y, *mask.size]})
    return image, annotations


def main() -> None:
    coco = {"images": [], "annotations": [], "categories": [{"id": i, "name": name} for i, name in enumerate(CLASSES)]}
    for seed in range(IMAGE_COUNT + NEW_IMAGE_COUNT):
        image, annotations = render_scene(seed)
        path = Path("fasteners" if seed < IMAGE_COUNT else "new", f"tray{seed:03}.png")
        path.parent.mkdir(exist_ok=True)
        image.save(path)
        if seed < IMAGE_COUNT:
            coco["images"].append({"id": seed, "file_name": path.name, "width": SIDE, "height": SIDE})
            coco["annotations"] += annotations
    Path("fasteners/boxes.json").write_text(json.dumps(coco))
    print(f"Wrote {IMAGE_COUNT} annotated images to fasteners/, and {NEW_IMAGE_COUNT} more to new/.")


if __name__ == "__main__":
    main()
