"""Allocates and frees at random, in every size class of PyTorch's allocator and on two streams. The batch is the seed.

Some blocks are used by a third stream, and so are freed late. With a second argument it limits its allocator to so
many bytes.
"""

import random
import sys

import torch

generator = random.Random(int(sys.argv[1]))
if len(sys.argv) > 2:
    torch.cuda.set_per_process_memory_fraction(int(sys.argv[2]) / torch.cuda.get_device_properties(0).total_memory)
weight = torch.ones(4, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
streams = [torch.cuda.current_stream()] * 4 + [torch.cuda.Stream()]
reader = torch.cuda.Stream()
alive = []
while True:
    for _ in range(600):
        if generator.random() < len(alive) / 200:
            alive.pop(generator.randrange(len(alive)))
        else:
            with torch.cuda.stream(generator.choice(streams)):
                alive.append(torch.empty(int(2 ** generator.uniform(6, 30.5)), dtype=torch.uint8, device="cuda"))
            if len(alive) % 8 == 0:
                alive[-1].record_stream(reader)
    if generator.random() < 0.3:
        torch.cuda.empty_cache()
    weight.sum().backward()
    optimizer.step()
