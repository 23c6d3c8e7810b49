"""Make a folder that checks and times opreg's kernels on a GPU machine without the compiler."""

import argparse
import sys
from pathlib import Path

_USUAL_CANDIDATES = 16


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("names", nargs="*", help="carry only entries whose section/name contains one of these")
    add("--arch", default="sm_90", help="the architecture of the GPU")
    add("--candidates", type=int, metavar="N", help="carry N tuning candidates for each kernel")
    add("--tune", nargs="+", metavar="WORD", help="carry only these candidates, as for opreg tune")
    add("--python", metavar="X.Y", help="carry what the interop checks need, for this Python")
    add("--jobs", type=int, default=1, metavar="N", help="compile in N processes")
    arguments = parser.parse_intermixed_args()
    if arguments.candidates is not None and arguments.candidates < 2:
        parser.error("--candidates must be at least 2, since the default is one")
    import opreg
    from benchmarks.gpu.build import BundleError, build
    from opreg.cli import invocation

    try:
        own = None
        if arguments.tune:
            call = invocation.parse(arguments.tune[0], arguments.tune[1:], 0, abstract=True)
            own = call.op.name, call.op, call.inputs
        target = opreg.Target("cuda", arch=arguments.arch)
        candidates = arguments.candidates or _USUAL_CANDIDATES * bool(own)
        size = build(
            arguments.folder,
            target,
            arguments.names,
            candidates,
            own,
            arguments.python,
            max(arguments.jobs, 1),
        )
    except (BundleError, opreg.OpregError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    print(f"{arguments.folder}: {size / 1e6:.1f} MB. On the GPU machine, run python3 run.py in it.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
