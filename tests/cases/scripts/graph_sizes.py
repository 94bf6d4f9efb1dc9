"""Graphs of very unequal size are joined into one batch, in an object that is no tensor, dict or tuple.

Right: batch 64 runs 130 steps on an L4, although with no limit PyTorch reserves over twice as much.
"""

import argparse

import torch
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, required=True)
args = parser.parse_args()
torch.manual_seed(0)
sizes = (torch.randn(4000) * 1.1 + 6).exp().clamp(20, 40000).long().tolist()


class Graphs:
    def __init__(self, sizes: list[int]) -> None:
        self.nodes = torch.zeros(sum(sizes), 16)
        self.edges = torch.randint(sum(sizes), (2, 12 * sum(sizes)))


embed = torch.nn.Linear(16, 256).cuda()
layers = torch.nn.ModuleList(torch.nn.Linear(512, 256) for _ in range(4)).cuda()
optimizer = torch.optim.Adam([*embed.parameters(), *layers.parameters()])
for _ in range(100):
    for graphs in DataLoader(sizes, args.batch_size, shuffle=True, collate_fn=Graphs, drop_last=True):
        h, (source, target) = embed(graphs.nodes.cuda()), graphs.edges.cuda()
        for layer in layers:
            h = h.index_add(0, target, layer(torch.cat([h[source], h[target]], 1)).relu())
        optimizer.zero_grad()
        h.square().mean().backward()
        optimizer.step()
