"""Matrix products and convolutions."""

import attrs
import torch
import torch.nn.functional as F

import opreg
from benchmarks.gpu.case import Case, built_in, defined, typed

_OWN = "benchmarks.gpu.cases._products"
_HALF, _BRAIN = (torch.float16, 1e-3), (torch.bfloat16, 8e-3)


def _flops(m: int, k: int, n: int) -> int:
    return 2 * m * k * n


_MATMUL = Case(
    "matmul",
    lambda m, k, n: [torch.randn(m, k), torch.randn(k, n) / k**0.5],
    (4096, 4096, 4096),
    (64, 48, 80),
    built_in("matmul"),
    torch.matmul,
    flops=_flops,
)
_LINEAR = Case(
    "linear_gelu",
    lambda m, k, n: [torch.randn(m, k), torch.randn(n, k) / k**0.5, torch.randn(n)],
    (8192, 1024, 4096),
    (40, 64, 48),
    lambda x, weight, bias: opreg.ops.gelu(x @ weight.T + bias),
    lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)),
    flops=_flops,
)
_CONV = Case(
    "conv",
    lambda n, c, side: [torch.randn(n, c, side, side), torch.randn(c, c, 3, 3) / (9 * c) ** 0.5],
    (64, 64, 56),
    (1, 8, 10),
    built_in("conv", padding=1),
    lambda x, weight: F.conv2d(x, weight, padding=1),
    flops=lambda n, c, side: 2 * 9 * n * (c * side) ** 2,
)

CASES = [
    typed(_MATMUL, *_HALF),
    typed(_MATMUL, *_BRAIN),
    typed(_MATMUL, torch.float32, 2e-5),  # each result adds up 4,096 float32 terms
    typed(_LINEAR, torch.bfloat16, 2e-2),  # the product, the sum and the result are each rounded
    typed(attrs.evolve(_MATMUL, name="thin_matmul", full=(16, 8192, 8192)), *_HALF),
    typed(attrs.evolve(_MATMUL, name="odd_matmul", full=(4093, 4091, 4099)), *_HALF),
    Case(
        "linear_int8",
        lambda m, k, n: [torch.randint(-128, 128, (r, k), dtype=torch.int8) for r in (m, n)],
        (4096, 4096, 4096),
        (64, 64, 80),
        defined(_OWN, "int8_linear"),
        lambda x, weight: torch._int_mm(x, weight.T),
        tolerance=0,
        flops=_flops,
        reference=lambda x, weight: (x.double() @ weight.double().T).int(),
    ),
    _CONV,
    typed(attrs.evolve(_CONV, full=(64, 128, 56)), *_HALF),
    Case(
        "manhattan_distances",
        lambda m, k, n: [torch.randn(m, k), torch.randn(n, k)],
        (2048, 256, 2048),
        (20, 40, 24),
        defined(_OWN, "manhattan"),
        lambda a, b: torch.cdist(a, b, p=1),
        flops=_flops,
    ),
]
