"""Matrix products and convolutions."""

import torch
import torch.nn.functional as F

from benchmarks.gpu.case import Case, built_in, typed

_MATMUL = Case(
    "matmul",
    lambda m, k, n: [torch.randn(m, k), torch.randn(k, n) / k**0.5],
    (4096, 4096, 4096),
    (64, 48, 80),
    built_in("matmul"),
    torch.matmul,
    flops=lambda m, k, n: 2 * m * k * n,
)

CASES = [
    typed(_MATMUL, torch.float16, 1e-3),
    typed(_MATMUL, torch.bfloat16, 8e-3),
    typed(_MATMUL, torch.float32, 2e-5),  # each result adds up 4,096 float32 terms
    Case(
        "conv",
        lambda n, c, side: [
            torch.randn(n, c, side, side),
            torch.randn(c, c, 3, 3) / (9 * c) ** 0.5,
        ],
        (64, 64, 56),
        (1, 8, 10),
        built_in("conv", padding=1),
        lambda x, weight: F.conv2d(x, weight, padding=1),
        flops=lambda n, c, side: 2 * 9 * n * (c * side) ** 2,
    ),
]
