"""Trains a model of timm's on one batch that stays on the GPU, as timm's own benchmark does. Arguments: MODEL BATCH."""

import sys

import timm
import torch

name, batch = sys.argv[1], int(sys.argv[2])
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
