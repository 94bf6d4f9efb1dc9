"""Accumulates two batches for each step, and validates on long inputs after each epoch. Arguments: WRAPPER BATCH."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

wrapper, batch = sys.argv[1], int(sys.argv[2])
dist.init_process_group("nccl")
torch.cuda.set_device(0)
net = nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1024)).cuda()
net = {"ddp": nn.parallel.DistributedDataParallel, "fsdp": FullyShardedDataParallel, "fsdp2": fully_shard}[wrapper](net)
if wrapper == "ddp":
    net = torch.compile(net, backend="aot_eager")
optimizer = torch.optim.AdamW(net.parameters())
data = TensorDataset(torch.zeros(1, 64, 1024).expand(4 * batch * 45, -1, -1))
for _ in range(2):
    for index, (x,) in enumerate(DataLoader(data, batch, sampler=DistributedSampler(data))):
        net(x.cuda()).square().mean().backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    net.eval()
    with torch.no_grad():
        net(torch.zeros(batch, 4096, 1024, device="cuda"))
    net.train()
    torch.distributed.checkpoint.save(net.state_dict(), checkpoint_id="checkpoint")
