"""The ops that multiply matrices. Each function draws one case, and returns the call that is to be timed."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from .draws import Draws, and_backward, noise

Case = Callable[[], Any]


def _most_operations(draws: Draws, dtype: torch.dtype, is_tf32: bool) -> float:
    """It keeps a case to a few milliseconds."""
    return draws.most_elements * (400 if dtype is torch.float32 and not is_tf32 else 4000)


def _type_of_product(draws: Draws) -> tuple[torch.dtype, bool]:
    dtype, is_tf32 = draws.type(0.65), draws.chance(0.5)
    torch.backends.cuda.matmul.allow_tf32 = is_tf32
    return dtype, is_tf32


def linear(draws: Draws) -> Case:
    dtype, is_tf32 = _type_of_product(draws)
    inner = draws.width(32, 16384, 0.05)
    outer = draws.width(8192, 160000, 0.5) if draws.chance(0.12) else draws.width(max(8, inner // 8), 8 * inner, 0.1)
    outer = min(outer, draws.most_elements // inner)
    most_rows = min(
        draws.most_elements / max(inner, outer), _most_operations(draws, dtype, is_tf32) / (2 * inner * outer)
    )
    rows = draws.width(max(1, int(most_rows) >> (5 if draws.chance(0.7) else 12)), max(1, int(most_rows)), 0.3)
    features, weight = noise([rows, inner], dtype), noise([outer, inner], dtype)
    weight = weight.detach().t().contiguous().t().requires_grad_() if draws.chance(0.2) else weight
    bias = noise([outer], dtype) if draws.chance(0.5) else None
    return lambda: and_backward(functional.linear(features, weight, bias))


def batched_product(draws: Draws) -> Case:
    dtype, _ = _type_of_product(draws)
    rows, inner = draws.width(16, 2048, 0.3), draws.width(16, 512, 0.1)
    columns = rows if draws.chance(0.6) else draws.width(16, 2048, 0.2)
    count = max(1, draws.elements() // max(rows * columns, rows * inner, inner * columns))
    left, right = noise([count, rows, inner], dtype), noise([count, columns, inner], dtype)
    return lambda: and_backward(left @ right.transpose(1, 2))


def convolution(draws: Draws) -> Case:
    kind = draws.choices(["point", "dense", "first", "depthwise", "grouped", "transposed"], [24, 34, 10, 18, 6, 8])[0]
    dimensions, dtype = draws.choices([1, 2, 3], [5, 75, 20])[0], draws.type(0.7)
    inner = draws.choice([1, 3, 3, 4]) if kind == "first" else draws.width(16, 512 if dimensions == 3 else 2048)
    ratio = draws.choice([0.25, 0.5, 1, 2, 4] if kind == "point" else [0.5, 1, 1, 1, 2])
    outer = draws.size(2, 24) if kind == "point" and draws.chance(0.08) else max(8, int(inner * ratio) // 8 * 8)
    kernel, stride = 1 if kind == "point" else 3, 2 if draws.chance(0.1 if kind == "point" else 0.2) else 1
    groups, dilation = 1, draws.size(2, 24) if kind == "dense" and stride == 1 and draws.chance(0.12) else 1
    if kind == "first":
        kernel, stride = draws.choice([(3, 1), (3, 2), (7, 2), (4, 4), (16, 16)][: 4 if dimensions == 3 else 5])
        outer = draws.width(256, 1024) if kernel == 16 else draws.width(16, 128)
    elif kind == "depthwise":
        outer, groups, kernel = inner, inner, draws.choice([3, 3, 5, 7] if dimensions < 3 else [3])
    elif kind == "grouped":
        groups = draws.choice([2, 4, 8, 32])
        inner = outer = groups * max(4, inner // groups)
    elif kind == "transposed":
        kernel, stride = draws.choice([2, 2, 4]), 2
    elif kind == "dense" and dilation == 1 and draws.chance(0.12):
        kernel = 2 if stride == 2 else 5
    is_transposed = kind == "transposed"
    growth = outer / inner * stride ** (dimensions if is_transposed else -dimensions)
    operations = 2 * outer // groups * kernel**dimensions / (1 if is_transposed else stride**dimensions)
    elements = min(draws.elements() / max(1, growth), _most_operations(draws, dtype, True) / 2 / operations)
    shape, is_last = draws.images(dimensions, inner, max(1, int(elements))), draws.chance(0.35)
    shape[2:] = [max(side, kernel) for side in shape[2:]]
    images = noise(shape, dtype, is_last, gradient=False)
    weight_shape = [inner, outer] if is_transposed else [outer, inner // groups]
    weight = noise(weight_shape + [kernel] * dimensions, dtype, is_last, gradient=False)
    padding = 0 if kernel == stride else dilation * ((kernel - 1) // 2)
    settings = [*([it] * dimensions for it in (stride, padding, dilation)), is_transposed, [0] * dimensions, groups]

    def run() -> None:
        """The two gradients are timed apart, since a script may need either alone."""
        result = torch.ops.aten.convolution(images, weight, None, *settings)
        for mask in [[False, True, False], [True, False, False]][: 1 if kind == "first" else 2]:
            torch.ops.aten.convolution_backward(result, images, weight, None, *settings, mask)

    return run


def _attention(draws: Draws, backends: list[Any] | None) -> Case:
    length, head = draws.width(64, 8192, 0.25), draws.choice([32, 64, 64, 64, 80, 128, 128])
    heads, dtype = draws.choice([8, 12, 16, 32]), draws.type(0.85 if backends else 1)
    most = min(
        draws.most_elements / 4 / (length * head), _most_operations(draws, dtype, False) / (12 * length**2 * head)
    )
    batch = max(1, draws.size(max(1, most / 16), most) // heads)
    query, key, value = (noise([batch, length, heads, head], dtype).transpose(1, 2) for _ in range(3))
    is_causal, dropout = draws.chance(0.45), draws.choice([0.0, 0.0, 0.1])
    mask = noise([batch, 1, length, length], dtype, gradient=False) if not is_causal and draws.chance(0.4) else None

    def attend() -> None:
        and_backward(functional.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal))

    def attend_with_backends() -> None:
        with sdpa_kernel(backends or []):
            attend()

    return attend_with_backends if backends else attend


def attention(draws: Draws) -> Case:
    """With the kernel that PyTorch chooses. If that is cuDNN's, each shape is compiled first."""
    return _attention(draws, None)


def attention_without_cudnn(draws: Draws) -> Case:
    return _attention(draws, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])


def recurrence(draws: Draws) -> Case:
    hidden, dtype = draws.width(128, 2048), draws.choice([torch.float16, torch.float32])
    kind, layers = draws.choice([torch.nn.LSTM, torch.nn.LSTM, torch.nn.GRU]), draws.choice([1, 2, 3])
    network = kind(hidden, hidden, layers, bidirectional=draws.chance(0.3), device="cuda", dtype=dtype)
    batch = draws.width(8, 512)
    length = min(draws.size(16, 256), math.ceil(draws.most_elements / 32 / (batch * hidden)))
    sequence = noise([length, batch, hidden], dtype)
    return lambda: and_backward(network(sequence)[0])
