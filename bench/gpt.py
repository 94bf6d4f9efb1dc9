"""The `gpt` workload in PyTorch. Run as a program, it writes the parity fixture for a sweep config.

The fixture has the files that `fixture.py` writes for XNet2d, computed in f64 from values that f32 holds exactly.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

STEPS = 3


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.c_attn = nn.Linear(width, 3 * width)
        self.c_proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.c_attn(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        return self.c_proj(attended.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c_fc = nn.Linear(width, 4 * width)
        self.c_proj = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(functional.gelu(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.attn = Attention(width, heads)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = Mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Gpt(nn.Module):
    def __init__(self, width: int = 768, heads: int = 12, depth: int = 1) -> None:
        super().__init__()
        self.h = nn.Sequential(*(Block(width, heads) for _ in range(depth)))

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.h(embeddings)


def write_fixture(config_path: Path, folder: Path, batch: int) -> None:
    config = yaml.safe_load(config_path.read_text())
    width, heads, length, depth = (config["model"][key] for key in ("width", "heads", "length", "depth"))
    model = Gpt(width, heads, depth)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Ones, zeros and attention that is nearly even would hide mistakes.
            if name.endswith("c_attn.weight"):
                parameter.mul_(2)
            elif parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    embeddings, target = torch.randn(batch, length, width), torch.randn(batch, length, width)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "weights.safetensors")
    save_file({"embeddings": embeddings, "target": target}, folder / "inputs.safetensors")

    settings = {key: value for key, value in config["optimizer"].items() if key != "name"}
    optimizer = torch.optim.AdamW(model.double().parameters(), **settings)
    losses: list[float] = []
    for step in range(STEPS):
        optimizer.zero_grad()
        hidden = model(embeddings.double())
        loss = functional.mse_loss(hidden, target.double())
        loss.backward()
        if step == 0:
            gradients = {name: p.grad.float() for name, p in model.named_parameters() if p.grad is not None}
            save_file({"hidden": hidden.detach().float()} | gradients, folder / "first_step.safetensors")
        optimizer.step()
        losses.append(loss.item())
    expected = {"batch": batch, "parameters": sum(p.numel() for p in model.parameters()), "losses": losses}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="with all four keys of the model, and AdamW's settings")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch", type=int, default=2)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # So that the order of sums, and with it the last bit, does not depend on the cores.
    write_fixture(args.config, args.folder, args.batch)


if __name__ == "__main__":
    main()
