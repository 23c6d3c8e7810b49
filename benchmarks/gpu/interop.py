"""What a user of PyTorch or CuPy does, through the same code. `shelf` stands in for the compiler.

Each function of `CHECKS` yields results beside what they should be. Each of `CALLS` returns calls
that are too short for the GPU to matter, whose cost to the host is timed.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import opreg
from benchmarks.gpu.case import Function, leaves, widened
from benchmarks.gpu.machines import Call, Gpu

Comparisons = Iterator[tuple[Any, Any]]

TOLERANCE = 1e-4  # for float32, through several layers and two orders of gradient
_STEPS = 200


def _normal(machine: Gpu, *shapes: Sequence[int]) -> list[Tensor]:
    return [machine.put(torch.randn(shape)).requires_grad_() for shape in shapes]


def _block(x: Any, gain: Any, weight: Any) -> Any:
    return opreg.ops.tanh(opreg.ops.softmax(x * gain) @ weight)


def _torch_block(x: Tensor, gain: Tensor, weight: Tensor) -> Tensor:
    return torch.tanh(torch.softmax(x * gain, -1) @ weight)


def _block_inputs(machine: Gpu, rows: int = 37) -> list[Tensor]:
    return _normal(machine, (rows, 48), (48,), (48, 20))


def _recurrent(xs: Any, decay: Any) -> Any:
    return opreg.scan(lambda h, x: (opreg.ops.tanh(x + h * decay),) * 2, xs[0], xs)[1]


def _torch_recurrent(xs: Tensor, decay: Tensor) -> Tensor:
    states = [xs[0]]
    for x in xs:
        states.append(torch.tanh(x + states[-1] * decay))
    return torch.stack(states[1:])


def _trained(fn: Function) -> Function:
    """Return what gives the result of `fn`, and the gradients of its sum of squares."""

    def step(*xs: Tensor) -> Any:
        y = fn(*xs)
        return y, torch.autograd.grad(y.square().sum(), xs)

    return step


def _beside(ours: Function, theirs: Function, *xs: Tensor) -> tuple[Any, Any]:
    return ours(*xs), widened(theirs)(*xs)


def autograd(machine: Gpu) -> Comparisons:
    block = _trained(opreg.jit(_block))
    for _ in range(3):  # later calls take a shortcut
        yield _beside(block, _trained(_torch_block), *_block_inputs(machine))
    x, gain, weight = _block_inputs(machine)
    yield _beside(block, _trained(_torch_block), x.T.contiguous().T, gain, weight)


def second_order(machine: Gpu) -> Comparisons:
    def slope(fn: Function) -> Function:
        return _trained(lambda x: torch.autograd.grad(fn(x).sum(), x, create_graph=True)[0])

    yield _beside(slope(opreg.ops.gelu), slope(F.gelu), *_normal(machine, (1031,)))


def numbers(machine: Gpu) -> Comparisons:
    formula = lambda x, scale, shift: x * scale + shift
    fn, (x,) = opreg.jit(formula), _normal(machine, (1031,))
    for scale, shift in ((0.5, 1), (-3.0, 7), (1e-3, -2)):
        ours, theirs = (functools.partial(f, scale=scale, shift=shift) for f in (fn, formula))
        yield _beside(_trained(ours), _trained(theirs), x)
        yield fn(x.detach(), scale, shift), theirs(x)


def lengths_that_change(machine: Gpu) -> Comparisons:
    softmax, theirs = _trained(opreg.ops.softmax), _trained(lambda x: x.softmax(-1))
    for rows in (3, 10, 17, 64, 33, 10):
        yield _beside(softmax, theirs, *_normal(machine, (rows, 50)))


def transforms(machine: Gpu) -> Comparisons:
    def each(fn: Function) -> Function:
        return lambda xs: (
            torch.vmap(torch.func.grad(lambda x: fn(x).square().sum()))(xs),
            torch.func.jvp(fn, (xs[0],), (xs[1],)),
        )

    (xs,) = _normal(machine, (5, 131))
    yield _beside(each(opreg.ops.sigmoid), each(torch.sigmoid), xs.detach())


def under_torch_compile(machine: Gpu) -> Comparisons:
    block = opreg.jit(_block)
    ours = torch.compile(lambda *xs: block(*xs) * 2, fullgraph=True, backend="aot_eager")
    theirs = lambda *xs: _torch_block(*xs) * 2
    yield _beside(_trained(ours), _trained(theirs), *_block_inputs(machine))


def training_in_a_graph(machine: Gpu) -> Comparisons:
    step, xs = _trained(opreg.jit(_block)), [x.detach() for x in _block_inputs(machine)]
    call = lambda: step(*[x.detach().requires_grad_() for x in xs])
    with machine.side_stream():
        call()
    replay = machine.captured(call)
    for _ in range(2):
        fresh = _block_inputs(machine)
        for x, values in zip(xs, fresh, strict=True):
            x.copy_(values.detach())
        yield replay(), widened(_trained(_torch_block))(*fresh)


def scans_on_threads(machine: Gpu) -> Comparisons:
    """Each thread has a stream, and meets the same addresses again, and then new ones."""
    fn, decay = opreg.jit(_recurrent), machine.put(torch.rand(130))

    def work(xs: Tensor) -> Any:
        with machine.side_stream():
            given, total = torch.empty_like(xs[0]), torch.zeros_like(xs[0])
            for x in xs:
                total += fn(given.copy_(x), decay)
            return total + fn(xs[1], decay)

    jobs = machine.put(torch.randn(3, 5, 24, 130))
    fn(jobs[0, 0], decay)
    with ThreadPoolExecutor(len(jobs)) as pool:
        for xs, total in zip(jobs, list(pool.map(work, jobs)), strict=True):
            yield total, sum(widened(_torch_recurrent)(x, decay) for x in (*xs, xs[1]))


def cupy_arrays(machine: Gpu) -> Comparisons:
    fn, tensors = opreg.jit(_block), [x.detach() for x in _block_inputs(machine)]
    expected = widened(_torch_block)(*tensors)
    if machine.emulated:  # NumPy's arrays ask for the same program
        yield fn(*[x.numpy() for x in tensors]), expected
        return
    import cupy

    given = [cupy.asarray(x.cpu().numpy()) for x in tensors]
    yield fn(*given).get(), expected
    yield fn.compiled(*given)(tensors[0], *given[1:]), expected
    with cupy.cuda.Stream(non_blocking=True) as stream:
        yield fn(*given).get(), expected
        stream.begin_capture()
        result = fn(*given)
        stream.end_capture().launch(stream)
        yield result.get(), expected


CHECKS: list[Callable[[Gpu], Comparisons]] = [
    autograd,
    scans_on_threads,
    numbers,
    second_order,
    lengths_that_change,
    transforms,
    training_in_a_graph,
    cupy_arrays,
    under_torch_compile,
]


def flattened(pair: tuple[Any, Any]) -> tuple[list[Any], list[Any]]:
    """Return the arrays on both sides of a comparison, without their history."""
    got, wanted = ([x.detach() if torch.is_tensor(x) else x for x in leaves(y)] for y in pair)
    return got, wanted


def _both(ours: Function, theirs: Function, *xs: Any) -> dict[str, Call]:
    return {"opreg": functools.partial(ours, *xs), "PyTorch": functools.partial(theirs, *xs)}


def relu_as_an_operator(machine: Gpu) -> dict[str, Call]:
    return _both(opreg.ops.relu, torch.relu, machine.put(torch.randn(1024)))


def relu_as_an_executable(machine: Gpu) -> dict[str, Call]:
    x = machine.put(torch.randn(1024))
    return _both(opreg.compile(opreg.ops.relu, x), torch.relu, x)


def relu_forward_and_backward(machine: Gpu) -> dict[str, Call]:
    step = lambda fn: lambda x: torch.autograd.grad(fn(x), x, x)
    return _both(step(opreg.ops.relu), step(torch.relu), *_normal(machine, (1024,)))


def product_with_a_number(machine: Gpu) -> dict[str, Call]:
    return _both(opreg.ops.multiply, torch.mul, machine.put(torch.randn(1024)), 0.5)


def _long_scan(machine: Gpu) -> tuple[Function, Tensor, Tensor]:
    return opreg.jit(_recurrent), machine.put(torch.randn(_STEPS, 32)), machine.put(torch.rand(32))


def scan_of_200_steps(machine: Gpu) -> dict[str, Call]:
    fn, xs, decay = _long_scan(machine)
    return _both(fn, _torch_recurrent, xs, decay)


def scan_of_200_steps_at_new_addresses(machine: Gpu) -> dict[str, Call]:
    (fn, xs, decay), kept = _long_scan(machine), []
    keeping = lambda fn: lambda *xs: kept.append(fn(*xs))
    return _both(keeping(fn), keeping(_torch_recurrent), xs, decay)


CALLS: list[Callable[[Gpu], dict[str, Call]]] = [
    relu_as_an_operator,
    relu_as_an_executable,
    relu_forward_and_backward,
    product_with_a_number,
    scan_of_200_steps,
    scan_of_200_steps_at_new_addresses,
]
