"""Kernels that memory bounds, on arrays several times the size of a GPU's last cache."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import opreg
from benchmarks.gpu.case import Case, backward, built_in, defined, one, typed

KEEP, EPS = 0.9, 1e-5
BINS, LOW, HIGH = 256, -4.0, 4.0


def rows_and_weight(rows: int, cols: int) -> list[Tensor]:
    return [torch.randn(rows, cols), torch.randn(cols)]


def activation(name: str, theirs: Callable[..., Any]) -> Case:
    return Case(name, one, (1 << 26,), (4099,), built_in(name), theirs)


def doubled(x: Any) -> tuple[int, int]:
    return 2 * x.shape[2], 2 * x.shape[3]


def two_thirds(x: Any) -> tuple[int, int]:
    return x.shape[1] * 2 // 3, x.shape[2] * 2 // 3


def shrink_picture(x: Tensor) -> Tensor:
    """PyTorch resizes only floats on a GPU."""
    y = F.interpolate(x.permute(0, 3, 1, 2).float(), two_thirds(x), mode="bilinear")
    return y.round().to(torch.uint8).permute(0, 2, 3, 1)


def events(count: int) -> list[Tensor]:
    """Return values in the middle of their bins, so that no rounding moves one, and weights."""
    width = (HIGH - LOW) / BINS
    return [((torch.randn(count) / width).floor() + 0.5) * width, torch.rand(count)]


def histogram(x: Tensor, weights: Tensor) -> Tensor:
    slots = ((x - LOW) * (BINS / (HIGH - LOW)) + 1).clamp(0, BINS + 1).long()
    return weights.new_zeros(BINS + 2).index_add_(0, slots, weights)[1:-1]


_SOFTMAX = Case(
    "softmax", one, (16384, 4096), (9, 256), built_in("softmax"), lambda x: torch.softmax(x, -1)
)
_LAYER_NORM = Case(
    "layer_norm",
    lambda rows, cols: [*rows_and_weight(rows, cols), torch.randn(cols)],
    (16384, 4096),
    (9, 256),
    built_in("layer_norm"),
    lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
)
_TRANSPOSE = Case(
    "transpose", one, (8192, 8192), (72, 40), lambda x: x.T, lambda x: x.T.contiguous()
)

_FORWARD = [
    typed(_SOFTMAX, torch.bfloat16, 8e-3),
    typed(_LAYER_NORM, torch.bfloat16, 8e-3),
    typed(activation("gelu", F.gelu), torch.bfloat16, 8e-3),
    _SOFTMAX,
    _LAYER_NORM,
    activation("relu", torch.relu),
    activation("sigmoid", torch.sigmoid),
    activation("tanh", torch.tanh),
    activation("bnll", lambda x: F.softplus(x)),
    Case(
        "pixel_softmax",
        one,
        (16, 21, 512, 512),
        (2, 21, 8, 12),
        built_in("pixel_softmax"),
        lambda x: torch.softmax(x, 1),
    ),
    Case(
        "resize_float32",
        one,
        (16, 64, 128, 128),
        (1, 3, 12, 16),
        lambda x: opreg.ops.resize(x, size=doubled(x), coordinates="half_pixel"),
        lambda x: F.interpolate(x, doubled(x), mode="bilinear"),
    ),
    Case(
        "resize_uint8",
        lambda *shape: [torch.randint(256, shape, dtype=torch.uint8)],
        (32, 1080, 1920, 3),
        (1, 18, 24, 3),
        lambda x: opreg.ops.resize(x, size=two_thirds(x), coordinates="half_pixel", layout="NHWC"),
        shrink_picture,
        tolerance=1,  # for integers it is absolute; a tie may round either way
    ),
    Case(
        "dropout_with_index",
        lambda count: [torch.randn(count), torch.randperm(count)[: count // 10].clone()],
        (1 << 26,),
        (4099,),
        built_in("dropout_with_index", scale=1 / KEEP),
        lambda x, index: (x * (1 / KEEP)).index_fill_(0, index, 0),
    ),
    Case(
        "scale_rows",
        rows_and_weight,
        (16384, 4096),
        (601, 64),
        defined("benchmarks.suites.graphs", "scale_rows"),
        lambda x, weight: F.rms_norm(x, weight.shape, weight, EPS),
    ),
    Case(
        "bias_gelu_residual",
        lambda rows, cols: [*rows_and_weight(rows, cols), torch.randn(rows, cols)],
        (16384, 4096),
        (9, 256),
        lambda x, bias, residual: opreg.ops.gelu(x + bias) + residual,
        lambda x, bias, residual: F.gelu(x + bias).add_(residual),
    ),
    _TRANSPOSE,
    typed(_TRANSPOSE, torch.bfloat16, 8e-3),
    Case("cumsum", one, (16384, 4096), (9, 256), built_in("cumsum", axis=1), lambda x: x.cumsum(1)),
    Case("sum_rows", one, (16384, 4096), (9, 256), built_in("sum", axis=1), lambda x: x.sum(1)),
    Case("sum_columns", one, (16384, 4096), (601, 8), built_in("sum", axis=0), lambda x: x.sum(0)),
    Case(
        "sum_long_rows", one, (4, 1 << 24), (2, 20004), built_in("sum", axis=1), lambda x: x.sum(1)
    ),
    Case(
        "cross_entropy",
        lambda rows, classes: [torch.randn(rows, classes), torch.randint(classes, (rows,))],
        (4096, 32000),
        (7, 300),
        defined("examples.cross_entropy", "cross_entropy"),
        lambda logits, labels: F.cross_entropy(logits, labels),
    ),
    Case(
        "weighted_histogram",
        events,
        (1 << 26,),
        (4099,),
        lambda *xs: defined("examples.weighted_histogram", "weighted_histogram")(
            *xs, bins=BINS, range=(LOW, HIGH)
        ),
        histogram,
        tolerance=1e-4,  # a bin adds up to 800,000 float32 weights
    ),
]
_DIFFERENTIATED = (
    "layer_norm",
    "pixel_softmax",
    "resize_float32",
    "dropout_with_index",
    "scale_rows",
)

CASES = [*_FORWARD, *[backward(c) for c in _FORWARD if c.name in _DIFFERENTIATED]]
