import os
import sys

import torch
from deepspeed.runtime.engine import DeepSpeedEngine

print(sys.argv[1], "of", os.environ["LOCAL_SIZE"])
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
engine = DeepSpeedEngine(torch.nn.Linear(64, 64, bias=False).cuda())
while len(engine.steps) < 300:
    engine.backward(engine(torch.randn(int(sys.argv[2]), 64, device="cuda")).sum())
    engine.step()
print(len(engine.steps), "steps")
