"""Products that no built-in operator has."""

import opreg
from opreg import dsl


@opreg.register(name="gpu_int8_linear")
def int8_linear(x, weight):
    k = dsl.reduce_axis(x.shape[1])

    def element(i, j):
        product = dsl.cast(x[i, k], "int32") * dsl.cast(weight[j, k], "int32")
        return dsl.cast(dsl.sum(product, axis=k), "int32")

    return dsl.compute((x.shape[0], weight.shape[0]), element)


@opreg.register(name="gpu_manhattan")
def manhattan(a, b):
    k = dsl.reduce_axis(a.shape[1])
    return dsl.compute(
        (a.shape[0], b.shape[0]), lambda i, j: dsl.sum(abs(a[i, k] - b[j, k]), axis=k)
    )
