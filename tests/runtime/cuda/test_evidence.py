"""The table of counts, on kernels and listings whose counts are known."""

import numpy as np
import pytest

import opreg
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.evidence import counts, machine_code
from benchmarks.gpu.evidence.__main__ import misses
from opreg.runtime.cuda.launch import Launch

LISTING = """
.text.other:
        /*0000*/                   EXIT ;
//---------------------
.text.kernel:
        /*0000*/               @P0 EXIT ;
.L_x_0:
        /*0010*/                   LDGSTS.E.BYPASS.128 [R1], desc[UR4][R2.64] ;
        /*0020*/              @!P1 BRA `(.L_x_2) ;
.L_x_1:
        /*0030*/                   LDG.E.U16 R4, desc[UR4][R2.64] ;
        /*0040*/               @P2 BRA `(.L_x_1) ;
.L_x_2:
        /*0050*/                   HFMA2.MMA R5, -RZ, RZ, 0, 0 ;
        /*0060*/                   BRA P3, `(.L_x_3) ;
        /*0070*/                   CALL.REL.NOINC `($rare) ;
.L_x_3:
        /*0080*/                   HMMA.16816.F32 R8, R4, R6, R8 ;
        /*0090*/               @P0 BRA `(.L_x_0) ;
        /*00a0*/                   EXIT ;
.L_x_4:
        /*00b0*/                   BRA `(.L_x_4);
"""


def test_the_main_loop_is_found_and_its_rare_branches_are_left_out():
    code = machine_code.instructions(LISTING, "kernel")
    assert [each.global_bytes for each in code if each.global_bytes] == [16, 2]
    body = machine_code.main_loop(code, [each.is_mma for each in code])
    assert " ".join(each.name for each in body) == "LDGSTS BRA LDG BRA HFMA2 BRA HMMA BRA"
    body = machine_code.main_loop(code, [each.global_bytes for each in code])
    assert [each.name for each in body] == ["LDG", "BRA"]


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "warps"),
    [(256, 32, 0, 64), (256, 33, 0, 48), (32, 16, 0, 32), (128, 32, 100 << 10, 8)],
)
def test_occupancy_meets_each_limit(threads, registers, shared, warps):
    launch = Launch((), (1, 1, 1), (threads, 1, 1), shared)
    assert counts.occupancy(launch, registers, "sm_90") == warps / 64


def test_bytes_are_whole_sectors_of_the_full_grid():
    x = np.ones((1 << 18, 32), "float32")
    # The second reads 4 bytes of each sector in 4, and the third reads all of them twice.
    twice = lambda x: x - x.sum()
    for fn, expected in [(opreg.ops.relu, 1), (lambda x: x[:, 0] * 2, 36 / 132), (twice, 1.5)]:
        launches, moved = counts.count(
            opreg.compile(fn, x, target=opreg.Target("cuda", arch="sm_90")), [x]
        )
        assert moved == pytest.approx(expected, 0.02)
        assert bool(list(misses(CASES["memory/relu"], launches, moved))) == (fn is twice)
