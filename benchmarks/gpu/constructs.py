"""A small program for each thing that the language can say. Their results on the CPU are carried.

Sizes are odd, and large enough for several blocks.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

import opreg
from opreg import Spec, dsl, dtypes, ops

Inputs = Sequence[Any]


@attrs.frozen
class Construct:
    """A function, compiled once for `specs` or else for the first of `calls`."""

    name: str
    fn: Callable[..., Any]
    calls: Sequence[Inputs]
    specs: Sequence[Spec] | None = None
    knobs: Mapping[str, Any] = attrs.Factory(dict)


@opreg.register
def polar(x: dsl.Tensor, y: dsl.Tensor) -> Any:
    return dsl.compute(x.shape, lambda *i: (dsl.hypot(x[i], y[i]), dsl.atan2(y[i], x[i])))


@opreg.register
def peak_and_mass(x: dsl.Tensor) -> Any:
    """Return each row's greatest value and its sum of exponentials below that, in one pass."""

    def merge(a: Any, b: Any) -> Any:
        peak = dsl.maximum(a[0], b[0])
        return peak, a[1] * dsl.exp(a[0] - peak) + b[1] * dsl.exp(b[0] - peak)

    k = dsl.reduce_axis(x.shape[1])
    return dsl.compute(x.shape[:1], lambda i: dsl.reduce(merge, (-1e30, 0.0), (x[i, k], 1.0), k))


@opreg.register
def level_and_trend(x: dsl.Tensor) -> Any:
    def step(state: Any, i: Any, t: Any) -> Any:
        level = 0.5 * x[i, t] + 0.5 * (state[0] + state[1])
        return level, 0.25 * (level - state[0]) + 0.75 * state[1]

    return dsl.scan(x.shape, 1, lambda i, t: (x[i, 0], 0.0), step)


@opreg.register
def cheapest_path(cost: dsl.Tensor) -> dsl.Tensor:
    def cell(total: dsl.Tensor, b: Any, i: Any, j: Any) -> Any:
        above = dsl.where(i > 0, total[b, i - 1, j], math.inf)
        left = dsl.where(j > 0, total[b, i, j - 1], math.inf)
        return abs(cost[b, i, j]) + dsl.where(i + j > 0, dsl.minimum(above, left), 0)

    return dsl.recurrence(cost.shape, cost.dtype, cell)


@opreg.register
def collatz_steps(x: dsl.Tensor) -> dsl.Tensor:
    def count(i: Any) -> Any:
        step = lambda s: (dsl.where(s[0] % 2 == 0, s[0] // 2, 3 * s[0] + 1), s[1] + 1)
        return dsl.while_loop(lambda s: s[0] > 1, step, (x[i], 0), 100)[1]

    return dsl.compute(x.shape, count)


@opreg.register
def thinned(x: dsl.Tensor, key: dsl.Tensor) -> dsl.Tensor:
    return dsl.compute(x.shape, lambda i: dsl.where(dsl.random(key[()], i) < 0.75, x[i], 0))


class Combining(opreg.Attrs):
    how: str = opreg.field(doc="How an update meets what is there.")


@opreg.register(attrs=Combining)
def pooled(attrs: Combining, base: dsl.Tensor, index: dsl.Tensor, x: dsl.Tensor) -> dsl.Tensor:
    return dsl.scatter(base, x.shape, lambda i: index[i], lambda i: x[i], attrs.how)


def recurrent(xs: Any, weight: Any) -> Any:
    step = lambda state, x: (ops.tanh(x + state @ weight),) * 2
    return opreg.scan(step, xs[0], xs)[1]


def newton(a: Any) -> Any:
    far = lambda x: abs(x * x - a).max() > 1e-3
    return opreg.while_loop(far, lambda x: (x + a / x) / 2, a, 30)


def attend(q: Any, k: Any, v: Any) -> Any:
    return ops.softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v


def gradient(fn: Callable[..., Any], number: int = 0) -> Callable[..., Any]:
    return opreg.grad(lambda *xs: (fn(*xs) ** 2).sum(), number)


_rng = np.random.default_rng(0)


def _normal(*shape: int, dtype: str = "float32", scale: float = 1) -> np.ndarray:
    return (_rng.standard_normal(shape) * scale).astype(dtypes.to_numpy(dtype))


def _whole(low: int, high: int, *shape: int, dtype: str = "int64") -> np.ndarray:
    return _rng.integers(low, high, shape).astype(dtypes.to_numpy(dtype))


def _once(name: str, fn: Callable[..., Any], *inputs: Any) -> Construct:
    return Construct(name, fn, [inputs])


def _loops() -> Iterator[Construct]:
    yield _once("tuple_compute", polar, _normal(37, 131), _normal(37, 131))
    yield _once("reducer", peak_and_mass, _normal(67, 301))
    yield _once("reducer_of_long_rows", peak_and_mass, _normal(2, 20011))
    yield _once("tuple_scan", level_and_trend, _normal(131, 97))
    yield _once("tuple_scan_backward", gradient(lambda x: level_and_trend(x)[0]), _normal(131, 97))
    yield _once("running_sum", lambda x: ops.cumsum(x, axis=1), _normal(2, 20011))
    yield _once("recurrence", cheapest_path, _normal(5, 41, 67))
    yield _once("recurrence_backward", gradient(cheapest_path), _normal(5, 41, 67))
    yield _once("inner_while_loop", collatz_steps, _whole(1, 1000, 2053))
    yield _once("random", thinned, _normal(4099), np.array(1 << 40))
    sequence = _normal(19, 5, 24), _normal(24, 24, scale=0.2)
    yield _once("scan", recurrent, *sequence)
    yield _once("scan_backward", gradient(recurrent, 1), *sequence)
    yield _once("while_loop", newton, abs(_normal(1031)) + 1)


def _whole_tensors() -> Iterator[Construct]:
    chain = lambda a, b, c: opreg.einsum("bij,jk,bkl->bil", a, b, c)
    yield _once("einsum", chain, _normal(3, 37, 29), _normal(29, 45), _normal(3, 45, 18))
    yield _once("sort", ops.sort, _normal(3, 2053))
    yield _once("argsort", ops.argsort.bind(descending=True), _whole(0, 9, 67, 37, dtype="int32"))
    yield _once("top_k", ops.top_k.bind(k=5), _normal(9, 3001))
    qkv = _normal(3, 2, 67, 32)
    yield _once("vmap", opreg.vmap(attend), *qkv)
    yield _once("jvp", lambda q, k, v: opreg.jvp(attend)((q, k, v), (k, v, q)), *qkv)


def _halves() -> Iterator[Construct]:
    for dtype in dtypes.HALVES:
        x, (weight, bias) = _normal(37, 264, dtype=dtype), _normal(2, 264, dtype=dtype)
        yield _once(f"gelu_{dtype}", ops.gelu, x)
        yield _once(f"layer_norm_{dtype}", ops.layer_norm, x, weight, bias)
        yield _once(f"matmul_{dtype}", ops.matmul, x, _normal(264, 136, dtype=dtype))
        odd = _normal(67, 45, dtype=dtype), _normal(45, 131, dtype=dtype)
        yield _once(f"matmul_of_odd_sizes_{dtype}", ops.matmul, *odd)
    product = lambda a, b: ops.cast(a, dtype="int32") @ ops.cast(b, dtype="int32")
    factors = _whole(-128, 128, 67, 256, dtype="int8"), _whole(-128, 128, 256, 80, dtype="int8")
    yield _once("matmul_int8", product, *factors)


def _tensor_cores() -> Iterator[Construct]:
    """Yield each instruction in each layout, on whole numbers so that the sums are exact."""
    ways = {"ab": lambda a, b: a @ b, "atbt": lambda a, b: a.T @ b.T}
    for way, fn in ways.items():
        for dtype, depth, grouped in [
            *[("float16", depth, True) for depth in (16, 32, 64)],  # each width of swizzle
            ("bfloat16", 64, False),
            ("int8", 64, True),
            ("int8", 128, False),
        ]:
            shapes = [(136, 392), (392, 72)] if way == "ab" else [(392, 136), (72, 392)]
            inputs = [_whole(-2, 3, *shape, dtype=dtype) for shape in shapes]
            widened = lambda a, b, fn=fn: fn(*[ops.cast(x, dtype="int32") for x in (a, b)])
            knobs = {"rows": 128, "columns": min(depth, 64), "depth": depth, "warpgroups": grouped}
            name = f"{'wgmma' if grouped else 'mma'}_{way}_{dtype}_{depth}"
            yield Construct(name, widened if dtype == "int8" else fn, [inputs], knobs=knobs)


def _atomics() -> Iterator[Construct]:
    """Yield updates that collide, of whole numbers so that their order cannot show."""
    for dtype in ("int8", "uint8", "int16", "float16", "bfloat16", "float32", "float64"):
        for how, places in (("add", 1031), ("add", 77), ("max", 1031), ("set", 1031)):
            base, x = _whole(0, 3, places, dtype=dtype), _whole(0, 3, 6007, dtype=dtype)
            name = f"atomic_{how}_into_{places}_{dtype}"
            yield _once(name, pooled.bind(how=how), base, _whole(0, places, 6007), x)


def _dynamic() -> Iterator[Construct]:
    def sized(name: str, fn: Callable[..., Any], *shapes: Any, dtype: str = "float32") -> Construct:
        calls = [
            [_normal(*map(sizes.get, shape, shape), dtype=dtype, scale=0.2) for shape in shapes]
            for sizes in ({"m": 33, "n": 136}, {"m": 70, "n": 45}, {"m": 1, "n": 1})
        ]
        return Construct(f"dynamic_{name}", fn, calls, [Spec(shape, dtype) for shape in shapes])

    yield sized("elementwise", lambda x, bias: ops.gelu(x + bias), ("m", "n"), ("n",))
    yield sized("softmax", ops.softmax, ("m", "n"))
    yield sized("transpose", lambda x: x.T, ("m", "n"))
    yield sized("column_sums", lambda x: x.sum(axis=0), ("m", "n"))
    yield sized("matmul", ops.matmul, ("m", "n"), ("n", 72), dtype="float16")
    yield sized("attention", attend, (2, "m", 32), (2, "n", 32), (2, "n", 32))
    yield sized("scan", recurrent, ("m", 3, 8), (8, 8))


def constructs() -> list[Construct]:
    return [*_tensor_cores(), *_halves(), *_loops(), *_whole_tensors(), *_dynamic(), *_atomics()]
