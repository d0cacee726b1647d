import multiprocessing
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import siftlake
from siftlake import SiftlakeError
from tests.support.annotations import create_striped_mask, write_coco_file, write_images
from tests.support.basics import create_image, query_value, write_file


def test_a_data_loader_with_workers_returns_samples_in_query_order(lake, photos):
    write_file(photos / "loose.png", create_image(9))
    siftlake.ingest(lake, photos, labels="folders")
    query = "SELECT id FROM samples ORDER BY path DESC"
    dataset = siftlake.torch_dataset(lake, query, where="path NOT LIKE 'green%'", transform=v2.Resize((8, 8)))
    ((pixels, targets),) = torch.utils.data.DataLoader(dataset, 8, num_workers=1, multiprocessing_context="spawn")
    assert [dataset.classes[class_index] for class_index in targets] == ["red"] * 4 + ["blue"] * 4
    assert pixels.float().mean((2, 3)).argmax(1).tolist() == [0] * 4 + [2] * 4
    assert len(siftlake.torch_dataset(lake, task="images")) == 13
    write_file(photos / "red/003.png", create_image(1))
    with pytest.raises(SiftlakeError, match="changed since"):
        dataset[0]


def test_a_transform_applies_to_boxes_and_masks(lake, tmp_path):
    root = write_images(tmp_path / "set", "a.jpg", "b.jpg", "c.jpg")
    write_coco_file(root / "a.json", [(0, 2, [0, 1, 6, 5])], ["a.jpg", "b.jpg"])
    write_file(root / "masks/c.png", Image.fromarray(create_striped_mask(7, 9, 255)))
    siftlake.ingest(lake, root)
    flip = v2.RandomHorizontalFlip(1)
    (_, target), (_, empty_target) = siftlake.torch_dataset(lake, transform=flip)
    assert (target["boxes"].tolist(), target["labels"].tolist()) == ([[90, 1, 96, 6]], [1])
    assert empty_target["boxes"].shape == (0, 4)
    dataset = siftlake.torch_dataset(lake, task="segment", transform=flip)
    assert (dataset.classes, dataset[0][1][0, ::32].tolist()) == (["7", "9"], [-100, 1, 0])
    with pytest.raises(SiftlakeError, match="`id` or `sample_id`"):
        siftlake.torch_dataset(lake, "SELECT path FROM samples")


@pytest.mark.long
def test_the_two_node_example_trains_an_encoder_that_embed_accepts(lake, photos, tmp_path, tiny_cnn):
    # Run in a long-lived xdist worker, this scenario intermittently ends that process without a traceback. The cause
    # is unknown, and it has not happened in a new process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(run_two_node_example, lake, photos, tmp_path, tiny_cnn).result()


def run_two_node_example(lake, photos, tmp_path, tiny_cnn):
    siftlake.run(lake, photos, labels="folders", encoder=tiny_cnn)
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    launch_arguments = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port}"
    script_arguments = [
        Path(__file__).parents[3] / "examples/many_nodes.py",
        lake,
        f"local-dir:{tiny_cnn}",
        "encoder",
        "2",
    ]
    nodes = [
        subprocess.Popen(
            [sys.executable, *launch_arguments.split(), "--node-rank", rank, *script_arguments], cwd=tmp_path
        )
        for rank in "01"
    ]
    assert [node.wait(300) for node in nodes] == [0, 0]
    previous_encoder = query_value(lake, "SELECT encoder FROM encoders")
    assert siftlake.embed(lake, encoder=tmp_path / "encoder").encoder != previous_encoder
