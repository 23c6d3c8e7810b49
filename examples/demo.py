"""Register a new image operator, and run it with `resize` on a photograph, and tune it.

python examples/demo.py [photograph] [--output build/demo.png]
"""

import argparse
import sys
import timeit
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import opreg
from opreg import dsl


class InkAttrs(opreg.Attrs):
    strength: float = opreg.field(1.0, doc="How dark the outlines are.", ge=0)


@opreg.register(attrs=InkAttrs)
def ink(attrs, image):
    """Darken the edges in an image of height, width and colour, as if outlined with a pen."""
    h, w, _ = image.shape

    def brightness(y, x):  # with a border that repeats the nearest pixel
        y, x = dsl.minimum(dsl.maximum(y - 1, 0), h - 1), dsl.minimum(dsl.maximum(x - 1, 0), w - 1)
        return sum(dsl.cast(image[y, x, c], "float32") for c in range(3)) / 765

    def shade(y, x):  # falls from 1 as Sobel's gradient grows
        dx = sum(k * (grey[y + d, x + 2] - grey[y + d, x]) for d, k in enumerate((1, 2, 1)))
        dy = sum(k * (grey[y + 2, x + d] - grey[y, x + d]) for d, k in enumerate((1, 2, 1)))
        return dsl.exp(-attrs.strength * (dx * dx + dy * dy))

    grey = dsl.compute((h + 2, w + 2), brightness, name="grey")
    shades = dsl.compute((h, w), shade, name="shade")
    return dsl.compute(
        image.shape, lambda y, x, c: dsl.cast(image[y, x, c] * shades[y, x], "uint8")
    )


def numpy_ink(image, strength):
    red, green, blue = image.transpose(2, 0, 1).astype(np.float32)
    grey = np.pad((red + green + blue) / 765, 1, mode="edge")
    across, down = grey[:, 2:] - grey[:, :-2], grey[2:] - grey[:-2]
    dx = across[:-2] + 2 * across[1:-1] + across[2:]
    dy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    return (image * np.exp(-strength * (dx * dx + dy * dy))[..., None]).astype(np.uint8)


def numpy_resize(image, size):
    result = image.astype(np.float32)
    for axis in (1, 0):
        old, new = image.shape[axis], size[axis]
        place = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
        low = place.astype(np.intp)
        weight = (place - low).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        a, b = result.take(low, axis), result.take(np.minimum(low + 1, old - 1), axis)
        result = a + (b - a) * weight
    return np.rint(result).astype(np.uint8)


def compare(name, with_opreg, with_numpy):
    """Check that two calls agree, print their times, and return opreg's result."""
    result = with_opreg()
    # A value on the boundary between two levels may round either way.
    difference = np.abs(result.astype(np.int16) - with_numpy()).max()
    if difference > 1:
        sys.exit(f"{name} differs from NumPy by {difference} levels")
    ours, theirs = (
        1e3 * np.median(timeit.repeat(call, number=1, repeat=15))
        for call in (with_opreg, with_numpy)
    )
    print(
        f"{name:<7} opreg {ours:.2f} ms, NumPy {theirs:.2f} ms: {theirs / ours:.1f}x as fast;"
        f" they differ by at most {difference} of 255"
    )
    return result


def tune(image, expected, log, seconds):
    """Search for a better structure and knob values, then compile from the search's log."""
    operator = ink.bind(strength=0.6)
    print(f"\ntuning ink for {seconds:g} s")
    report = opreg.tune(operator, image, trials=None, seconds=seconds, log=log)
    tuned = opreg.compile(operator, image, logs=[log])
    if np.abs(tuned(image).astype(np.int16) - expected).max() > 1:
        sys.exit("the tuned ink gives another picture")
    print("\ncompiled from the log, with the same picture:")
    print(f"  decisions: record {tuned.record}")
    for kernel in tuned.kernels:
        print(f"  {', '.join(kernel.stages)}: {kernel.knobs}, record {kernel.record}")
    if changes := {d.name: d.value for d in tuned.decisions if d.source == "tuned"}:
        gain = report.default_seconds / report.seconds
        print(f"{gain:.2f}x the speed with the log, or with decisions={changes}")
    else:
        print("nothing beat the default; the table says how far each kernel is from its bound")


def load(path):
    if path is None:
        from skimage import data

        return data.astronaut()  # NASA's portrait of Eileen Collins, in the public domain
    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photograph", nargs="?", type=Path)
    parser.add_argument("--output", type=Path, default=Path("build/demo.png"))
    parser.add_argument("--seconds", type=float, default=8, help="how long to tune for")
    arguments = parser.parse_args()
    photograph = load(arguments.photograph)

    height, width, _ = photograph.shape
    size = (768, min(max(round(768 * width / height), 1), 4096))
    print(f"{width}x{height} pixels, resized to {size[1]}x{size[0]}")
    resize = opreg.ops.resize.bind(size=size, layout="NHWC", coordinates="half_pixel")
    resized = compare(
        "resize", lambda: resize(photograph[None])[0], lambda: numpy_resize(photograph, size)
    )
    inked = compare("ink", lambda: ink(resized, strength=0.6), lambda: numpy_ink(resized, 0.6))

    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.hstack([resized, inked])).save(arguments.output)
    print(f"wrote {arguments.output}")
    tune(resized, inked, arguments.output.with_suffix(".jsonl"), arguments.seconds)


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"demo: {error}")
