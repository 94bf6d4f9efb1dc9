"""One of timm's models in a Lightning module."""

import argparse

import lightning
import timm
import torch
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--batch-size", type=int, required=True)
parser.add_argument("--side", type=int, default=224)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--checkpoint", action="store_true")
flags = parser.parse_args()


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = timm.create_model(flags.model)
        if flags.checkpoint:
            self.net.set_grad_checkpointing()

    def training_step(self, labels: torch.Tensor) -> torch.Tensor:
        images = torch.randn(len(labels), 3, flags.side, flags.side, device=self.device)
        return torch.nn.functional.cross_entropy(self.net(images), labels % 1000)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-5)


trainer = lightning.Trainer(
    precision="bf16-mixed", max_steps=1000, accumulate_grad_batches=flags.accumulate, enable_checkpointing=False
)
trainer.fit(Classifier(), DataLoader(range(1_000_000), flags.batch_size))
