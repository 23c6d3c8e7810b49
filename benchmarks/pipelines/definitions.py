"""Eight pipelines with no schedule. Each takes a language, `f`, and an image whose planes lead."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import opreg
from benchmarks.pipelines.languages import Box, Opreg

LEVELS, INTENSITIES = 6, 8
CELL, BINS = 8, 10


def grown(box: Box, by: int) -> list[range]:
    """Return `box` with a margin around its last two axes."""
    return [*box[:-2], *[range(span.start - by, span.stop + by) for span in box[-2:]]]


def whole(x: Any) -> list[range]:
    return [range(extent) for extent in x.shape]


def clamped(f: Any, x: Any) -> Callable[..., Any]:
    height, width = x.shape[-2:]
    return lambda *at: x[(*at[:-2], f.clip(at[-2], 0, height - 1), f.clip(at[-1], 0, width - 1))]


def luma(f: Any, x: Any, box: Box) -> Any:
    near = clamped(f, x)
    mix = lambda i, j: 0.299 * near(0, i, j) + 0.587 * near(1, i, j) + 0.114 * near(2, i, j)
    return f.stage("grey", box, mix)


def slopes(f: Any, grey: Any, box: Box) -> tuple[Any, Any]:
    sobel = lambda rise: (rise(-1) + 2 * rise(0) + rise(1)) * (1 / 12)
    across = lambda i, j: sobel(lambda d: grey[i + d, j + 1] - grey[i + d, j - 1])
    down = lambda i, j: sobel(lambda d: grey[i + 1, j + d] - grey[i - 1, j + d])
    return f.stage("dx", box, across), f.stage("dy", box, down)


def blurred(f: Any, name: str, x: Any, box: Box, taps: tuple[float, ...]) -> Any:
    steps = list(enumerate(taps, -(len(taps) // 2)))
    down = lambda *at: sum(w * x[(*at[:-2], at[-2] + d, at[-1])] for d, w in steps)
    wide = [*box[:-1], grown(box, len(taps) // 2)[-1]]
    columns = f.stage(f"{name}_down", wide, down)
    return f.stage(
        name, box, lambda *at: sum(w * columns[(*at[:-1], at[-1] + d)] for d, w in steps)
    )


def harris(f: Any, x: Any) -> Any:
    box = whole(x)[1:]
    dx, dy = slopes(f, luma(f, x, grown(box, 2)), grown(box, 1))

    def window(name: str, a: Any, b: Any) -> Any:
        product = f.stage(name, grown(box, 1), lambda *at: a[at] * b[at])
        total = lambda i, j: sum(product[i + p, j + q] for p in (-1, 0, 1) for q in (-1, 0, 1))
        return f.stage(f"sum_{name}", box, total)

    xx, xy, yy = window("xx", dx, dx), window("xy", dx, dy), window("yy", dy, dy)
    trace = f.stage("trace", box, lambda *at: xx[at] + yy[at])
    response = lambda *at: xx[at] * yy[at] - xy[at] * xy[at] - 0.04 * trace[at] * trace[at]
    return f.stage("response", box, response)


def _pyramid_boxes(box: Box) -> tuple[list[Box], list[Box]]:
    """Return what is needed of each level on the way up, and on the way down."""
    up = [box]
    for _ in range(LEVELS - 1):
        up.append([range((s.start - 1) // 2, s.stop // 2 + 1) for s in up[-1]])
    down = [up[-1]]
    for _ in range(LEVELS - 1):
        down.insert(0, [range(2 * s.start - 1, 2 * s.stop + 1) for s in down[0]])
    return up, down


def _pyramid(f: Any, name: str, base: Any, planes: Box, boxes: list[Box]) -> list[Any]:
    def halved(fine: Any, level: int) -> Any:
        mix = lambda at: (at(-1) + 3 * (at(0) + at(1)) + at(2)) * 0.125
        down = lambda *at: mix(lambda d: fine[(*at[:-2], 2 * at[-2] + d, at[-1])])
        rows = f.stage(f"{name}_rows{level}", [*planes, boxes[level][0], boxes[level - 1][1]], down)
        across = lambda *at: mix(lambda d: rows[(*at[:-1], 2 * at[-1] + d)])
        return f.stage(f"{name}{level}", [*planes, *boxes[level]], across)

    levels = [base]
    for level in range(1, LEVELS):
        levels.append(halved(levels[-1], level))
    return levels


def _doubled(f: Any, name: str, coarse: Any, planes: Box, fine: Box, small: Box) -> Any:
    def mix(i: Any, at: Callable[[Any], Any]) -> Any:
        share = f.cast(i % 2, "float32") * 0.5 + 0.25
        return at((i + 1) // 2) * (1 - share) + at((i - 1) // 2) * share

    across = lambda *at: mix(at[-1], lambda j: coarse[(*at[:-1], j)])
    rows = f.stage(f"{name}_rows", [*planes, small[0], fine[1]], across)
    down = lambda *at: mix(at[-2], lambda i: rows[(*at[:-2], i, at[-1])])
    return f.stage(name, [*planes, *fine], down)


def local_laplacian(f: Any, x: Any) -> Any:
    """Raise local contrast: each coefficient comes from a pyramid remapped around its own level."""
    (up, down), last, ks = _pyramid_boxes(whole(x)[1:]), INTENSITIES - 1, [range(INTENSITIES)]
    grey, reach = luma(f, x, down[0]), 256 * last

    def bump(n: Any) -> Any:
        t = f.cast(n, "float32") * (1 / 256)
        return t * f.exp(t * t * -0.5) * (1 / last)

    remap = f.stage("remap", [range(-reach, reach + 1)], bump)
    entry = lambda i, j: f.clip(f.cast(grey[i, j] * reach, "int32"), 0, reach)
    remapped = lambda k, i, j: grey[i, j] + remap[entry(i, j) - 256 * k]
    stacks = _pyramid(f, "stack", f.stage("stack0", [*ks, *down[0]], remapped), ks, down)
    guides = _pyramid(f, "guide", grey, [], down)

    def rebuilt(coarser: Any, n: int) -> Any:
        detail = stacks[n]
        if coarser is not None:
            smooth = _doubled(f, f"smooth{n}", stacks[n + 1], ks, up[n], up[n + 1])
            detail = f.stage(f"detail{n}", [*ks, *up[n]], lambda *at: stacks[n][at] - smooth[at])
            base = _doubled(f, f"base{n}", coarser, [], up[n], up[n + 1])

        def pixel(i: Any, j: Any) -> Any:
            level = guides[n][i, j] * last
            k = f.clip(f.cast(level, "int32"), 0, last - 1)
            share = level - f.cast(k, "float32")
            own = detail[k, i, j] * (1 - share) + detail[k + 1, i, j] * share
            return own if coarser is None else own + base[i, j]

        return f.stage(f"result{n}", up[n], pixel)

    result = functools.reduce(rebuilt, reversed(range(LEVELS)), None)
    colour = lambda c, i, j: result[i, j] * (x[c, i, j] + 0.01) / (grey[i, j] + 0.01)
    return f.stage("colour", whole(x), lambda *at: f.clip(colour(*at), 0.0, 1.0))


def bilateral_grid(f: Any, x: Any) -> Any:
    """Smooth within edges: splat into a grid of places and levels, blur that, and slice it."""
    near, cells = clamped(f, x), [range((extent - 1) // CELL + 2) for extent in x.shape]
    value = lambda y, x, p, q: f.clip(near(y * CELL + p - 4, x * CELL + q - 4), 0.0, 1.0)
    bin_of = lambda *at: f.clip(f.cast(value(*at) * BINS + 0.5, "int32"), 0, BINS)
    weight = lambda c, *at: f.where(c == 0, value(*at), 1.0)
    box, taps = [range(2), range(BINS + 2), *cells], (1.0, 4.0, 6.0, 4.0, 1.0)
    padded = grown([range(2), range(-2, BINS + 4), *cells], 2)
    grid = f.histogram("grid", padded, CELL, bin_of, weight)
    deep = lambda c, z, *at: sum(w * grid[(c, z + d, *at)] for d, w in enumerate(taps, -2))
    smooth = blurred(f, "smooth", f.stage("deep", grown(box, 2), deep), box, taps)

    def sliced(c: Any, i: Any, j: Any) -> Any:
        level = f.clip(x[i, j], 0.0, 1.0) * BINS
        z = f.clip(f.cast(level, "int32"), 0, BINS)
        mix = lambda at, share: at(0) + (at(1) - at(0)) * share
        fy, fx = (f.cast(k % CELL, "float32") * (1 / CELL) for k in (i, j))
        row = lambda dz, dy: mix(lambda dx: smooth[c, z + dz, i // CELL + dy, j // CELL + dx], fx)
        return mix(lambda dz: mix(lambda dy: row(dz, dy), fy), level - f.cast(z, "float32"))

    both = f.stage("sliced", [range(2), *whole(x)], sliced)
    return f.stage("ratio", whole(x), lambda i, j: both[0, i, j] / both[1, i, j])


def camera(f: Any, raw: Any) -> Any:
    """Develop a 10-bit GRBG mosaic: hot pixels, demosaicing, colour, tone and sharpening."""
    final = [range(extent - 16) for extent in raw.shape]
    box = grown(final, 1)
    half = [range(span.start // 2, (span.stop - 1) // 2 + 1) for span in box]
    at = lambda i, j: f.cast(raw[i + 8, j + 8], "int16")

    def calmed(i: Any, j: Any) -> Any:
        most = f.maximum(
            f.maximum(at(i - 2, j), at(i + 2, j)), f.maximum(at(i, j - 2), at(i, j + 2))
        )
        return f.minimum(at(i, j), most)

    calm = f.stage("calm", grown(final, 6), calmed)
    plane = lambda name, p, q: f.stage(
        name, grown(half, 2), lambda i, j: calm[2 * i + p, 2 * j + q]
    )
    gr, r, b, gb = plane("gr", 0, 0), plane("r", 0, 1), plane("b", 1, 0), plane("gb", 1, 1)
    mean = lambda a, b: (a + b + 1) >> 1

    def flatter(a: Any, b: Any, c: Any, d: Any, first: Any, second: Any) -> Any:
        return f.where(f.abs(a - b) < f.abs(c - d), first, second)

    def green(name: str, level: Any, upright: Any, d: int) -> Any:
        def pixel(i: Any, j: Any) -> Any:
            a, b, c, e = level[i, j], level[i, j + d], upright[i, j], upright[i - d, j]
            return flatter(a, b, c, e, mean(a, b), mean(c, e))

        return f.stage(name, grown(half, 1), pixel)

    g_r, g_b = green("g_r", gr, gb, 1), green("g_b", gb, gr, -1)

    def guided(own: Any, colour: Any, guide: Any, u: tuple[Any, Any], v: tuple[Any, Any]) -> Any:
        return own + mean(colour[u], colour[v]) - mean(guide[u], guide[v])

    def beside(name: str, own: Any, colour: Any, guide: Any, p: int, q: int) -> Any:
        pixel = lambda i, j: guided(own[i, j], colour, guide, (i, j), (i + p, j + q))
        return f.stage(name, half, pixel)

    def diagonal(name: str, own: Any, colour: Any, guide: Any, d: int) -> Any:
        def pixel(i: Any, j: Any) -> Any:
            pairs = ((i, j), (i + d, j - d)), ((i, j - d), (i + d, j))
            guesses = [guided(own[i, j], colour, guide, *pair) for pair in pairs]
            return flatter(*[colour[place] for pair in pairs for place in pair], *guesses)

        return f.stage(name, half, pixel)

    def woven(name: str, *sites: Any) -> Any:
        def pixel(i: Any, j: Any) -> Any:
            a, b, c, d = (site[i // 2, j // 2] for site in sites)
            return f.where(i % 2 == 0, f.where(j % 2 == 0, a, b), f.where(j % 2 == 0, c, d))

        return f.stage(name, box, pixel)

    reds = beside("r_gr", gr, r, g_r, 0, -1), r, diagonal("r_b", g_b, r, g_r, 1)
    blues = beside("b_gr", gr, b, g_b, -1, 0), diagonal("b_r", g_r, b, g_b, -1), b
    planes = (
        woven("red", *reds, beside("r_gb", gb, r, g_r, 1, 0)),
        woven("green", gr, g_r, g_b, gb),
        woven("blue", *blues, beside("b_gb", gb, b, g_b, 0, 1)),
    )

    def corrected(c: Any, i: Any, j: Any) -> Any:
        rows = (420, -110, -54), (-70, 390, -64), (-20, -150, 426)
        wide = [f.cast(plane[i, j], "int32") for plane in planes]
        red, green, blue = (sum(w * v for w, v in zip(row, wide, strict=True)) for row in rows)
        return f.cast(f.where(c == 0, red, f.where(c == 1, green, blue)) >> 8, "int16")

    colour = f.stage("colour", [range(3), *box], corrected)
    gamma = lambda n: f.cast(f.sqrt(f.cast(n, "float32") * (1 / 1024)) * 255 + 0.5, "uint8")
    curve = f.stage("curve", [range(1024)], gamma)
    tone = lambda *at: curve[f.cast(f.clip(colour[at], 0, 1023), "int32")]
    toned = f.stage("toned", [range(3), *box], tone)
    short = lambda value: f.cast(value, "int16")
    soft = lambda at: f.cast(mean(mean(short(at(-1)), short(at(1))), short(at(0))), "uint8")
    down = lambda c, i, j: soft(lambda d: toned[c, i + d, j])
    columns = f.stage("columns", [range(3), final[0], box[1]], down)

    def sharpened(c: Any, i: Any, j: Any) -> Any:
        own = short(toned[c, i, j])
        return f.cast(
            f.clip(2 * own - short(soft(lambda d: columns[c, i, j + d])), 0, 255), "uint8"
        )

    return f.stage("sharp", [range(3), *final], sharpened)


def unsharp_mask(f: Any, x: Any) -> Any:
    box, taps = whole(x)[1:], (0.036, 0.111, 0.217, 0.272, 0.217, 0.111, 0.036)
    grey = luma(f, x, grown(box, 3))
    soft = blurred(f, "soft", grey, box, taps)
    gain = f.stage("gain", box, lambda *at: (2 * grey[at] - soft[at]) / (grey[at] + 0.01))
    return f.stage("sharp", whole(x), lambda c, i, j: gain[i, j] * x[c, i, j])


def blur_chain(f: Any, x: Any) -> Any:
    """Five rounds of a binomial blur."""
    image = f.stage("padded", grown(whole(x), 5), clamped(f, x))
    for n in reversed(range(5)):
        image = blurred(f, f"blur{n}", image, grown(whole(x), n), (0.25, 0.5, 0.25))
    return image


def edge_strength(f: Any, x: Any) -> Any:
    """Blur, take the size of the slope, and fade what is weaker than its neighbours."""
    box, taps = whole(x)[1:], (0.0625, 0.25, 0.375, 0.25, 0.0625)
    soft = blurred(f, "soft", luma(f, x, grown(box, 4)), grown(box, 2), taps)
    dx, dy = slopes(f, soft, grown(box, 1))
    size = f.stage("size", grown(box, 1), lambda *at: f.sqrt(dx[at] * dx[at] + dy[at] * dy[at]))

    def ridge(i: Any, j: Any) -> Any:
        around = [size[i + p, j + q] for p, q in ((0, -1), (0, 1), (-1, 0), (1, 0))]
        return size[i, j] * f.exp(
            50 * f.minimum(size[i, j] - functools.reduce(f.maximum, around), 0)
        )

    return f.stage("ridge", box, ridge)


def fill_holes(f: Any, x: Any) -> Any:
    """Spread the colours of the bright pixels over the rest, through a pyramid."""
    (up, down), near, cs = _pyramid_boxes(whole(x)[1:]), clamped(f, x), [range(3)]
    weigh = lambda c, i, j: (
        f.where(c == 2, 1.0, near(c, i, j)) * f.maximum(near(2, i, j) - 0.4, 0.01)
    )
    levels = _pyramid(f, "known", f.stage("known0", [*cs, *down[0]], weigh), cs, down)

    def filled(coarser: Any, n: int) -> Any:
        guess, own = _doubled(f, f"guess{n}", coarser, cs, up[n], up[n + 1]), levels[n]
        pixel = lambda c, i, j: own[c, i, j] + (1 - own[2, i, j]) * guess[c, i, j]
        return f.stage(f"filled{n}", [*cs, *up[n]], pixel)

    total = functools.reduce(filled, reversed(range(LEVELS - 1)), levels[-1])
    return f.stage("ratio", [range(2), *up[0]], lambda c, i, j: total[c, i, j] / total[2, i, j])


@attrs.frozen
class Pipeline:
    """`planes` is the shape of the input before its rows and columns."""

    define: Callable[[Any, Any], Any]
    planes: tuple[int, ...] = (3,)
    mosaic: bool = False

    @functools.cache  # noqa: B019 (they last as long as the module)
    def operator(self) -> Any:
        compute = lambda x: self.define(Opreg(), x).tensor
        return opreg.register(compute, name=f"pipeline_{self.define.__name__}")

    def image(self, height: int = 1080, width: int = 1920) -> np.ndarray:
        """Return smooth shapes with noise on them."""
        rng, (i, j) = np.random.default_rng(0), np.ogrid[:height, :width]
        phase = rng.uniform(0, 6, (*self.planes, 1, 1))
        x = 0.5 + 0.4 * np.sin(i / 47 + phase) * np.cos(j / 71 + phase)
        x = np.clip(x + rng.normal(0, 0.04, x.shape), 0, 1)
        return (x * 1023).astype("uint16") if self.mosaic else x.astype("float32")


PIPELINES = {
    pipeline.define.__name__: pipeline
    for pipeline in (
        Pipeline(harris),
        Pipeline(local_laplacian),
        Pipeline(bilateral_grid, ()),
        Pipeline(camera, (), mosaic=True),
        Pipeline(unsharp_mask),
        Pipeline(blur_chain),
        Pipeline(edge_strength),
        Pipeline(fill_holes),
    )
}
