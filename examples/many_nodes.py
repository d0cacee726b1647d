"""`torchrun ... many_nodes.py LAKE MODEL OUTPUT_DIRECTORY [EPOCHS]`: fine-tune a timm model on a lake's train split."""

import os
import sys

import lightning
import timm
import torch
from timm.models import save_for_hf
from torchvision.transforms import v2

import siftlake


class Classifier(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.model(images), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def main(lake, model_name, output_directory, epochs="10"):
    dataset = siftlake.torch_dataset(lake, where="split = 'train'", task="classify")
    model = timm.create_model(model_name, pretrained=True, num_classes=len(dataset.classes))
    config = model.pretrained_cfg
    transforms = (
        v2.Resize(config["input_size"][1:]),
        v2.ToDtype(torch.float32, True),
        v2.Normalize(config["mean"], config["std"]),
    )
    dataset.transform = v2.Compose(transforms)
    devices_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    node_count = int(os.environ["WORLD_SIZE"]) // devices_per_node
    trainer = lightning.Trainer(
        strategy="ddp",
        num_nodes=node_count,
        devices=devices_per_node,
        max_epochs=int(epochs),
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier(model), torch.utils.data.DataLoader(dataset, 64, shuffle=True, num_workers=2))
    if trainer.is_global_zero:
        save_for_hf(model, output_directory, safe_serialization=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
