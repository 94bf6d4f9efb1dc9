"""Trains a model of timm's on one batch that stays on the GPU, as timm's own benchmark does."""

import argparse

import timm
import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--batch-size", type=int, required=True)
flags = parser.parse_args()
name, batch = flags.model, flags.batch_size
timm.layers.set_fused_attn(False)  # The PyTorch of timm's table had none.
model = timm.create_model(name).cuda()
optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
images, labels = torch.randn(batch, 3, 224, 224, device="cuda"), torch.randint(1000, (batch,), device="cuda")
for _ in range(40):
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    torch.cuda.synchronize()
