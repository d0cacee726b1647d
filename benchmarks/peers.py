"""The baselines, each used as its documentation shows. `python -m benchmarks.peers NAME PATH` prints JSON."""

import json
import sys
import time
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np


def run_cleanvision(directory: str) -> dict[str, Any]:
    from cleanvision import Imagelab

    Imagelab(data_path=directory).find_issues(verbose=False)
    return {}


def embed_fp32(
    directory: str, model: Any = None, device: str = "cpu", workers: int = 0, batch: int = 8
) -> tuple[Any, Any]:
    """Return unit embeddings and class indices for class directories, with Siftlake's model and input size.

    A batch of 8 was the fastest of 4, 8, 16 and 32 on two cores.
    """
    import timm
    import torch
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    model = model or timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224)
    model = model.eval().to(device)
    resize = transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC)
    normalise = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    images = ImageFolder(directory, transforms.Compose([resize, transforms.ToTensor(), normalise]))
    loader = torch.utils.data.DataLoader(images, batch, num_workers=workers, pin_memory=device == "cuda")
    with torch.inference_mode():
        vectors = torch.cat([model(pixels.to(device, non_blocking=True)) for pixels, _ in loader])
    return torch.nn.functional.normalize(vectors).cpu().numpy(), np.array(images.targets)


def create_probe() -> Any:
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(alpha=0.1, max_iter=1000)


def predict_out_of_fold(vectors: Any, labels: Any) -> Any:
    """Return out-of-fold probabilities. It uses one BLAS thread, which is several times faster than the default."""
    from sklearn.model_selection import cross_val_predict
    from threadpoolctl import threadpool_limits

    model = create_probe()
    with threadpool_limits(1, "blas"):
        return cross_val_predict(model, vectors, labels, method="predict_proba")


def run_datalab(vectors: Any, labels: Any) -> list[int]:
    """Return the indices with label issues. It also checks for near-duplicates and outliers."""
    from cleanlab import Datalab

    lab = Datalab({"label": labels}, label_name="label", verbosity=0)
    issue_types: dict[str, Any] = {"label": {}, "near_duplicate": {}, "outlier": {}}
    lab.find_issues(features=vectors, pred_probs=predict_out_of_fold(vectors, labels), issue_types=issue_types)
    return np.flatnonzero(lab.get_issues("label")["is_label_issue"]).tolist()


def select_core_set(vectors: Any, count: int) -> list[int]:
    from skactiveml.pool import CoreSet

    return CoreSet(random_state=0).query(vectors, np.full(len(vectors), np.nan), batch_size=count).tolist()


def adapt_activeml_strategy(name: str, **options: Any) -> Any:
    """Wrap the scikit-activeml strategy `name`. One that needs a classifier gets the probe's probabilities."""

    def select_batch(context: Any, candidates: Any, count: int, rng: Any) -> list[Any]:
        from skactiveml import pool
        from skactiveml.base import SkactivemlClassifier

        from siftlake.active.context import Pick
        from siftlake.active.strategies.baselines import select_random

        rows = np.flatnonzero(candidates.mask | context.covered)
        vectors, query_options = context.vectors[rows], {}
        if name in ("Badge", "UncertaintySampling"):
            if not context.predictions:
                return select_random(context, candidates, count, rng)
            probabilities = {
                vector.tobytes(): row
                for vector, row in zip(vectors, context.predictions.probabilities[rows], strict=True)
            }

            class Probe(SkactivemlClassifier):
                def fit(self, X: Any, y: Any) -> Any:
                    return self

                def predict_proba(self, X: Any) -> Any:
                    return np.array([probabilities[vector.astype(np.float32).tobytes()] for vector in X], np.float64)

            query_options = {"clf": Probe(), "fit_clf": False}
        query_strategy = getattr(pool, name)(random_state=int(rng.integers(2**31)), **options)
        selected_indices = query_strategy.query(
            vectors, np.where(context.covered[rows], 0, np.nan), batch_size=count, **query_options
        )
        return [Pick(row, name) for row in candidates.select_in_order(rows[selected_indices], count)]

    return select_batch


STRATEGIES = {name: adapt_activeml_strategy(name) for name in ("CoreSet", "TypiClust", "MaxHerding", "Badge")}
STRATEGIES["MarginSampling"] = adapt_activeml_strategy("UncertaintySampling", method="margin_sampling")


def run_chained_peers(directory: str) -> dict[str, Any]:
    """Run the peers' equivalent of the main job in one process, without a report or stored results."""
    run_cleanvision(directory)
    started = time.perf_counter()
    vectors, labels = embed_fp32(directory)
    seconds = time.perf_counter() - started
    run_datalab(vectors, labels)
    select_core_set(vectors, 50)
    create_probe().fit(vectors, labels)
    return {"embed_seconds": seconds}


def read_every_frame(job: str) -> dict[str, Any]:
    """`job` lists the frames to store from each video. They are saved beside it, at Siftlake's JPEG quality."""
    import cv2

    frame_count = 0
    quality = [cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    for path, frames in json.loads(Path(job).read_text()).items():
        capture, frame_indices = cv2.VideoCapture(path), set(frames)
        for index, (_, frame) in enumerate(takewhile(lambda read: read[0], (capture.read() for _ in count()))):
            if index in frame_indices:
                frame_count += cv2.imwrite(str(Path(job).with_name(f"{frame_count}.jpg")), frame, quality)
    return {"frames": frame_count}


PEERS = {
    "frames": read_every_frame,
    "cleanvision": run_cleanvision,
    "chain": run_chained_peers,
    "datalab": lambda file: {"rows": run_datalab(np.load(file)["vectors"], np.load(file)["labels"])},
    "coreset": lambda file: {"rows": select_core_set(np.load(file)["vectors"], 1000)},
}

if __name__ == "__main__":
    print("\n" + json.dumps(PEERS[sys.argv[1]](sys.argv[2])))
