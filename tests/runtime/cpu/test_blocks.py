import numpy as np

from opreg import ops
from opreg.runtime.cpu import blocks


def test_a_large_result_is_used_again_only_once_no_view_of_it_is_left():
    x = np.ones(blocks.LARGE // 4, "float32")
    first = ops.relu(x)
    address, view = first.ctypes.data, memoryview(first[5:][::2])
    del first
    second = ops.relu(2 * x)
    assert second.ctypes.data != address and (np.asarray(view) == 1).all()
    del view
    third = ops.relu(3 * x)
    assert third.ctypes.data == address and (second == 2).all() and (third == 3).all()
    assert third.flags.writeable and third.flags.c_contiguous
