"""Stencils and changes of layout, on interleaved bytes and on planes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.case import Case, Function, built_in, defined, one, typed


def pixels(*shape: int) -> list[Tensor]:
    return [torch.randint(256, shape, dtype=torch.uint8)]


def padded_planes(x: Tensor) -> Tensor:
    """PyTorch pools only floats on a GPU."""
    return F.pad(x.permute(2, 0, 1).float(), (2, 2, 2, 2), "replicate")


def window(name: str, pool: Function) -> Case:
    theirs = lambda x: pool(padded_planes(x), 5, 1).round().to(torch.uint8).permute(1, 2, 0)
    ours = defined("benchmarks.suites.images", name)
    return Case(name, pixels, (4320, 7680, 3), (7, 16, 3), ours, theirs, 0)


_POOL = Case(
    "max_pool",
    one,
    (64, 64, 112, 112),
    (1, 3, 8, 16),
    built_in("max_pool", kernel=3, strides=2, padding=1),
    lambda x: F.max_pool2d(x, 3, 2, 1),
)

CASES = [
    window("box5", F.avg_pool2d),
    typed(_POOL, torch.bfloat16, 8e-3),
    Case(
        "to_planes",
        pixels,
        (32, 1080, 1920, 3),
        (2, 4, 16, 3),
        built_in("transpose", axes=(0, 3, 1, 2)),
        lambda x: x.permute(0, 3, 1, 2).contiguous(),
        0,
    ),
    window("dilate5", F.max_pool2d),
    _POOL,
]
