"""Each case handles weights or data on the host, and checks its values and what it has cost. Then it takes steps."""

import copy
import os
import sys
import threading

import torch
from torch import nn
from torch.optim.adamw import adamw

MIB = 1 << 20
SIDE = 1 << 14  # A square matrix of floats with this side takes 1 GiB.


def peak_mib():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) >> 10 for line in status if line.startswith("VmHWM:"))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(SIDE, SIDE) * 0.02)
        self.down = nn.Parameter(torch.ones(SIDE, SIDE))
        self.gate = nn.Parameter(torch.empty(SIDE, SIDE).uniform_())


def fills():
    layer, init = nn.Linear(SIDE, SIDE), nn.init
    for fill in (init.uniform_, init.normal_, init.trunc_normal_, init.ones_, init.zeros_, init.eye_, init.orthogonal_):
        fill(layer.weight)
    for fill in (init.xavier_uniform_, init.xavier_normal_, init.kaiming_uniform_, init.kaiming_normal_):
        fill(layer.weight.data)
    init.constant_(layer.weight, 3)
    init.sparse_(nn.Linear(64, 1 << 22, bias=False).weight, 0)
    init.dirac_(nn.Conv2d(64, 64, 256).weight)
    layer.weight.data[: SIDE // 2].normal_().mul_(2)
    nn.utils.parametrizations.weight_norm(layer)
    nn.utils.parametrizations.spectral_norm(nn.Linear(SIDE, SIDE))
    return Experts(), nn.Embedding(SIDE, SIDE, padding_idx=0), nn.utils.skip_init(nn.Linear, SIDE, SIDE).half()


def copies():
    layer = copy.deepcopy(nn.Linear(SIDE, SIDE).half()).float()
    layer.load_state_dict(nn.Linear(SIDE, SIDE).state_dict())
    weight = layer.weight.detach()
    torch.cat([weight, weight.t().contiguous()]).pin_memory().cuda()
    torch.empty(2, SIDE, SIDE)[1].copy_(weight)
    with torch.inference_mode():
        weight.to(torch.bfloat16)
    worker = threading.Thread(target=weight.double)
    worker.start()
    worker.join()
    layer.to("cuda", torch.bfloat16).to("cpu", torch.float32, non_blocking=False).half()
    torch.empty(SIDE, SIDE).copy_(weight.cuda())
    return nn.Linear(SIDE, SIDE)(torch.ones(SIDE))


def saving():
    layer, labels = nn.Linear(SIDE, SIDE), torch.arange(1 << 16)
    for state in (layer.state_dict(), layer.cuda().state_dict()):
        torch.save({**state, "labels": labels}, "saved.pt")
        loaded = torch.load("saved.pt", weights_only=True)
        assert torch.equal(loaded.pop("labels"), labels) and os.stat("saved.pt").st_size < MIB
        nn.Linear(SIDE, SIDE).load_state_dict(loaded)


def safetensors_files():
    from safetensors.torch import load_file, save_file

    labels = torch.arange(1 << 16)
    save_file({**nn.Linear(SIDE, SIDE).state_dict(), "labels": labels}, "saved.safetensors")
    loaded = load_file("saved.safetensors")
    assert torch.equal(loaded.pop("labels"), labels) and os.stat("saved.safetensors").st_blocks * 512 < 4 * MIB
    layer = nn.Linear(SIDE, SIDE).half()
    layer.load_state_dict(loaded)
    return layer.cuda(), loaded["weight"].half(), load_file("saved.safetensors", device="cuda")


def updates():
    layer = nn.Linear(SIDE, SIDE)
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        layer.weight.grad, layer.bias.grad = torch.empty(SIDE, SIDE, device="cuda").cpu(), torch.ones(SIDE)
        states = [[torch.zeros_like(it) for it in layer.parameters()] for _ in range(2)]
        parameters, steps = list(layer.parameters()), [torch.tensor(1.0), torch.tensor(1.0)]
        settings = {"amsgrad": False, "beta1": 0.9, "beta2": 0.99, "lr": 0.1, "weight_decay": 0.1, "eps": 1e-8}
        with torch.no_grad():
            adamw(parameters, [it.grad for it in parameters], *states, [], steps, maximize=False, **settings, **options)


def write_large_checkpoint():
    torch.save({str(index): torch.full((MIB, 8), float(index)) for index in range(12)}, "large.pt")


def loading():
    with open("large.pt", "rb") as file:
        states = [torch.load(it, weights_only=True) for it in ("large.pt", file)]
    on_gpu = torch.load("large.pt", map_location="cuda", weights_only=True)
    model = nn.ParameterDict({name: torch.empty(MIB, 8, dtype=torch.half) for name in on_gpu})
    model.load_state_dict(states[0])
    assert model["7"][5, 5].item() == 7
    return model.cuda(), [weight.bfloat16() for weight in states[1].values()]


def true_values():
    images, labels = torch.rand(1 << 13, 1 << 10), torch.randint(9, (1 << 16,))
    torch.save((images, labels, images[:64].clone()), "data.pt")
    loaded, loaded_labels, few = torch.load("data.pt", weights_only=True)
    scaled, shared, halves = loaded.double() * 2, loaded.clone().share_memory_(), loaded.half()
    assert (few.double().cuda() > 0.5).sum().item() == (images[:64] > 0.5).sum().item()
    loaded.add_(1)
    torch.save(loaded, "data.pt")
    assert torch.equal(scaled, images.double() * 2) and torch.equal(shared, images)
    assert torch.equal(torch.load("data.pt", weights_only=True), images + 1)
    assert loaded_labels.cuda().max().item() == 8 and torch.equal(loaded_labels, labels)
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(halves), 64, num_workers=1)
    assert torch.equal(next(iter(batches))[0], images[:64].half())

    layer = nn.Linear(256, 256, bias=False)
    assert 0.03 < layer.weight.std().item() < 0.04 and len(layer.weight.unique()) > 60_000
    nn.init.orthogonal_(layer.weight)
    assert torch.allclose(layer(layer.weight), torch.eye(256), atol=1e-4)
    before = nn.init.ones_(layer.weight).detach().clone()
    layer.weight.data[0].zero_()
    assert before.sum().item() == 256 * 256 and layer.weight.sum().item() == 255 * 256


if sys.argv[1] == "write":  # It runs without sweep, so that its pages are not counted.
    sys.exit(write_large_checkpoint())
weight = torch.ones(4, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for case in sys.argv[1:]:
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")  # The peak starts again from what is resident.
    before = peak_mib()
    globals()[case]()
    print(f"{case} took {peak_mib() - before} MiB")
while True:
    weight.sum().backward()
    optimizer.step()
