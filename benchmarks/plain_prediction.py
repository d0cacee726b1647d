"""The baseline for `predict`: an exported model in a plain loop, with a default ONNX Runtime session.

`python -m benchmarks.plain_prediction MODEL_DIRECTORY SOURCE OUTPUT_DIRECTORY FPS`
"""

import csv
import importlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image


def iterate_images(source: Path, fps: float) -> Iterator[Any]:
    """Yield the RGB pixels of each JPEG in the directory `source`, or of `fps` frames a second of that video."""
    if source.is_dir():
        yield from (np.asarray(Image.open(path).convert("RGB")) for path in sorted(source.rglob("*.jpg")))
        return
    import av

    with av.open(source) as container:
        stream = container.streams.video[0]
        step = round(float(stream.average_rate or fps) / fps)
        for index, frame in enumerate(container.decode(stream)):
            if index % step == 0:
                yield frame.to_ndarray(format="rgb24")


def main(model_directory: str, source: str, output_directory: str, fps: str) -> None:
    sys.path.append(model_directory)
    predict = importlib.import_module("predict").load(model_directory)
    image_count = 0
    with Path(output_directory, "predictions.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        for image_count, rgb in enumerate(iterate_images(Path(source), float(fps)), 1):
            labels, confidences, _, boxes = predict(rgb)
            if labels.ndim == 2:
                mask = Image.fromarray(labels.astype(np.uint8))
                mask.save(Path(output_directory, f"{image_count}.png"), compress_level=3)
                writer.writerow([image_count, confidences.mean()])
            else:
                columns = [labels, confidences] if boxes is None else [labels, confidences, boxes]
                writer.writerows([image_count, *row] for row in np.column_stack(columns).tolist())
    print(json.dumps({"images": image_count}))


if __name__ == "__main__":
    main(*sys.argv[1:])
