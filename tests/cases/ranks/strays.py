"""Put tensors on the GPU in right and wrong ways. A comment marks each line that every rank runs on one GPU.

The other ranks keep 8 MiB there for each such line that makes a tensor, except for the two that `empty_cache` frees.
"""

import os

import torch
from torch import distributed as dist

SIZE = 2 << 20  # These many floats take 8 MiB.
local_rank = int(os.environ["LOCAL_RANK"])
is_first = local_rank == 0
FIRST_GPU = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
own_gpu = f"cuda:{local_rank}"
chosen_gpu = "cuda:0"


def choose_gpu():
    global chosen_gpu
    chosen_gpu = own_gpu


def does_logging():
    return not dist.get_rank()


def load_to_fixed(device):
    return torch.load("last0.pt", map_location=device)  # stray


def load_to_own(device):
    return torch.load("last0.pt", map_location=device)


def free_after_use(device):
    held_bytes = torch.cuda.memory_allocated()
    loaded = torch.load("last0.pt", map_location=device)
    torch.zeros(SIZE, device=device)
    del loaded
    assert torch.cuda.memory_allocated() == held_bytes, "looking at a line has kept its function's tensors alive"


def load_on_first():
    if dist.get_rank() != 0:
        return None
    return torch.load("last0.pt")


kept = [torch.zeros(SIZE, device=local_rank), torch.zeros(SIZE).to(own_gpu), torch.zeros(SIZE).cuda(local_rank)]
with torch.cuda.device(local_rank):
    kept.append(torch.zeros(SIZE, device="cuda"))
torch.cuda.synchronize(local_rank)
torch.cuda.synchronize()  # stray
kept.append(torch.zeros(SIZE, device="cuda"))  # stray
kept.append(torch.zeros(SIZE).cuda())  # stray
torch.save(kept[0], "last0.pt")
torch.save(kept[0].cpu(), "host.pt")
kept.append(torch.load("host.pt", map_location="cuda"))  # stray

dist.init_process_group("nccl")
torch.cuda.set_device(local_rank)

kept += [torch.zeros(SIZE, device="cuda"), torch.zeros(SIZE).cuda()]
kept += [torch.load("host.pt"), load_to_own(own_gpu), load_on_first()]
kept.append(torch.load("last0.pt", map_location="cpu"))
kept.append(torch.load("last0.pt", map_location="cuda"))
kept.append(torch.load("last0.pt", map_location={"cuda:0": own_gpu}))
kept.append(torch.load("last0.pt", map_location=lambda storage, _: storage.cuda(local_rank)))
kept.append(torch.load(f"last{dist.get_rank()}.pt"))
if is_first:
    kept.append(torch.load("last0.pt"))
if does_logging():
    kept.append(torch.load("last0.pt"))
free_after_use(own_gpu)
choose_gpu()
kept.append(torch.load("last0.pt", map_location=chosen_gpu))
if local_rank != -1:
    kept.append(torch.load("last0.pt"))  # stray
kept.append(torch.load("host.pt", "cuda:0"))  # stray
kept.append(load_to_fixed(FIRST_GPU))
kept.append(torch.zeros(SIZE).to(FIRST_GPU, torch.float))  # stray
freed = [torch.load("last0.pt") for _ in range(2)]  # stray
del freed
torch.cuda.empty_cache()

weight = torch.ones(4, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for _ in range(9):
    weight.sum().backward()
    optimizer.step()
