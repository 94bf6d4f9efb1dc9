"""A training script whose modules are named by its arguments, and that leaks."""

import sys

import torch

model = torch.nn.Sequential()
for name in sys.argv[1:]:
    model.add_module(name, torch.nn.Linear(256, 256))
optimizer = torch.optim.AdamW(model.parameters())
kept = []
while True:
    optimizer.zero_grad()
    model(torch.ones(64, 256)).sum().backward()
    optimizer.step()
    kept.append(torch.ones(1 << 18))
