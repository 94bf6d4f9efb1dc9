"""The ops whose time goes into reading and writing. Each function draws one case, and returns the call to be timed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .draws import Draws, and_backward, indices, noise
from .products import Case


def _images(draws: Draws, elements: int | None = None, least_channels: int = 16, half_share: float = 0.6) -> Tensor:
    dimensions = draws.dimensions()
    shape = draws.images(dimensions, draws.width(least_channels, 512 if dimensions == 3 else 2048), elements)
    return noise(shape, draws.type(half_share), channels_last=draws.chance(0.4))


def _tokens(draws: Draws) -> Tensor:
    rows, width = draws.rows(64, 8192, 0.05)
    batch = min(rows, draws.size(1, 256))
    return noise([batch, rows // batch, width], draws.type(0.5))


def activation(draws: Draws) -> Case:
    values = _tokens(draws)
    function: Any = draws.choice(
        [functional.relu, functional.gelu, functional.silu, torch.sigmoid, torch.tanh, torch.square]
    )
    function = draws.choice([function, function, functional.dropout, functional.leaky_relu, torch.rsqrt, torch.neg])
    return lambda: and_backward(function(values))


def arithmetic(draws: Draws) -> Case:
    left = _images(draws) if draws.chance(0.4) else _tokens(draws)
    shapes = [left.shape, left.shape, left.shape[-1:], [*left.shape[:-1], 1], [left.shape[1], *[1] * (left.dim() - 2)]]
    shape = draws.choice(shapes)
    is_last = not left.is_contiguous() and draws.chance(0.8)
    right = noise(shape, left.dtype if draws.chance(0.7) else draws.type(), is_last)
    function: Any = draws.choice([torch.add, torch.add, torch.mul, torch.mul, torch.div, lambda a, b: a * 0.5 + b])
    return lambda: and_backward(function(left, right))


def copy(draws: Draws) -> Case:
    values = (_images(draws) if draws.chance(0.4) else _tokens(draws)).detach()
    other_type = torch.float32 if values.dtype is draws.half else draws.half
    calls: list[Case] = [
        lambda: values.to(other_type),
        lambda: values.to(other_type),
        lambda: values.clone(),
        lambda: (torch.zeros_like(values), values.fill_(1), torch.randn_like(values)),
        lambda: values.transpose(1, -1).contiguous(),
        lambda: values.transpose(0, 1).contiguous(),
        lambda: values[..., 1:].contiguous(),
        lambda: values.movedim(1, -1).to(other_type),
        lambda: torch.cat([values[: len(values) // 2 + 1]] * 2, 1),
        lambda: torch.cat(values.chunk(2, -1)[::-1], -1),
        lambda: torch.where(values > 0, values, 0).masked_fill(values < 1, 0),
        lambda: (functional.pad(values, [1, 1]), values.roll(3, 1), values.flip(1)),
    ]
    return draws.choice(calls)


def reduction(draws: Draws) -> Case:
    values = (_images(draws) if draws.chance(0.4) else _tokens(draws)).detach()
    every = list(range(values.dim()))
    dimensions = draws.choice([every, every[-1:], every[:-1], every[2:], [0, *every[2:]], [1]])
    function: Any = draws.choice([torch.sum, torch.sum, torch.sum, torch.mean, torch.mean, torch.amax, torch.var])
    return lambda: function(values, dimensions)


def ordering(draws: Draws) -> Case:
    rows, width = draws.rows(8, 131072)
    values = noise([max(1, rows // 16), width], draws.type(), gradient=False)
    calls: list[Case] = [
        values.sort,
        lambda: values.topk(min(width, 8)),
        lambda: values.cumsum(-1),
        lambda: values.max(-1),
    ]
    return draws.choice([*calls, lambda: values.argmax(-1)])


def normalization_of_images(draws: Draws) -> Case:
    images = _images(draws, half_share=0.7)
    channels, kind = images.shape[1], draws.choices(["batch", "frozen", "instance", "group"], [60, 8, 16, 16])[0]
    scale, shift = (noise([channels], images.dtype if kind == "group" else torch.float32) for _ in range(2))
    mean, variance = torch.zeros(channels, device="cuda"), torch.ones(channels, device="cuda")
    if kind == "group":
        return lambda: and_backward(functional.group_norm(images, 32 if channels % 32 == 0 else 8, scale, shift))
    if kind == "instance":
        affine: list[Any] = [scale, shift] if draws.chance(0.5) else []
        return lambda: and_backward(functional.instance_norm(images, None, None, *affine))
    return lambda: and_backward(functional.batch_norm(images, mean, variance, scale, shift, kind == "batch"))


def normalization_of_tokens(draws: Draws) -> Case:
    tokens = _tokens(draws)
    scale, shift = (noise(tokens.shape[-1:], tokens.dtype) for _ in range(2))
    if draws.chance(0.25) and hasattr(functional, "rms_norm"):
        return lambda: and_backward(functional.rms_norm(tokens, list(scale.shape), scale))
    return lambda: and_backward(functional.layer_norm(tokens, scale.shape, scale, shift))


def softmax(draws: Draws) -> Case:
    shape = draws.images(draws.dimensions(), draws.size(2, 150)) if draws.chance(0.3) else draws.rows(32, 160000, 0.4)
    scores = noise(shape, draws.type(0.4))
    labels = indices(shape[1], shape[0], *shape[2:])
    if draws.chance(0.5):
        return lambda: functional.cross_entropy(scores, labels).backward()
    result_type = draws.choice([scores.dtype, torch.float32])
    return lambda: and_backward(scores.softmax(1, dtype=result_type))


def pooling(draws: Draws) -> Case:
    images = _images(draws)
    name = draws.choice(["max_pool", "max_pool", "max_pool", "avg_pool", "adaptive_avg_pool"])
    sizes = [draws.size(2, 7)] if name.startswith("adaptive") else draws.choice([[2], [3, 2, 1]])
    return lambda: and_backward(getattr(functional, f"{name}{images.dim() - 2}d")(images, *sizes))


def resizing(draws: Draws) -> Case:
    factor = draws.choice([2, 2, 4, 8])
    images = _images(draws, max(1, draws.elements() // (4 * factor**2)), least_channels=2, half_share=0.4)
    factor = 2 if images.dim() == 5 else factor
    smooth = "bilinear" if images.dim() == 4 else "trilinear"
    if images.dim() == 4 and draws.chance(0.2):
        grid = noise([len(images), *images.shape[2:], 2], images.dtype)
        return lambda: and_backward(functional.grid_sample(images, grid, align_corners=False))
    mode = draws.choice(["nearest", smooth, smooth])
    return lambda: and_backward(functional.interpolate(images, scale_factor=factor, mode=mode))


def indexing(draws: Draws) -> Case:
    rows, width = draws.rows(8, 4096, 0.1)
    rows = max(1, rows // 4)
    table = noise([draws.size(64, min(160000, draws.most_elements // width)), width], draws.type(0.3))
    chosen = indices(len(table), rows)
    each = chosen[:, None].expand(rows, width)
    calls: list[Case] = [lambda: functional.embedding(chosen, table)] * 2
    call = draws.choice(
        [*calls, lambda: table[chosen], lambda: table.index_select(0, chosen), lambda: table.gather(0, each)]
    )
    return lambda: and_backward(call())


def update(draws: Draws) -> Case:
    count, dtype = draws.size(4, 64), draws.type(0.25)
    mean = max(2, draws.elements() // count)
    weights = [noise([draws.width(8, 4 * mean)], dtype) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    name, is_fused = draws.choice(["AdamW", "AdamW", "SGD"]), draws.chance(0.35)
    settings = {"momentum": 0.9, "weight_decay": 1e-4} if name == "SGD" else {"fused": is_fused or None}
    optimizer = getattr(torch.optim, name)(weights, 1e-3, **settings)
    optimizer.step()
    return lambda: (torch.nn.utils.clip_grad_norm_(weights, 1.0), optimizer.step())


def transfer(draws: Draws) -> Case:
    on_host = torch.ones(draws.size(256, draws.most_elements // 16), pin_memory=draws.chance(0.5))
    return (lambda: on_host.cuda()) if draws.chance(0.7) else on_host.cuda().cpu
