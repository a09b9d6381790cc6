"""tg on this machine's CPU, beside ONNX Runtime, PyTorch, XLA, OpenBLAS and llama.cpp.

It exits with status 1 if results disagree, and never because of a time.
"""

import argparse
import fnmatch
import os
import statistics
import subprocess
import sys
from pathlib import Path

import decoding
import experts
import footprint
import jax
import networks
import operations
import training
from contest import CORES, WORK, Contest

CONTESTS = operations.CONTESTS | networks.CONTESTS | decoding.CONTESTS | training.CONTESTS | experts.CONTESTS


def limits() -> dict[str, float]:
    program, source = WORK / "limits", Path(__file__).with_name("limits.c")
    subprocess.run(["cc", "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", source, "-o", program], check=True)
    return dict(zip(["flops", "bytes"], map(float, subprocess.check_output([program]).split())))


def show(contest: Contest, most: dict[str, float]) -> None:
    for number, each in enumerate(contest.contestants):
        share = contest.work / each.median / most[contest.limit]
        names = f"{contest.name if number == 0 else '':24}{each.name:16}"
        figures = f"{each.median * 1e3:10.3f} ms{contest.speed(each):7.2f}{share:7.0%} of {contest.limit}"
        print(f"{names}{figures}{contest.error(each):10.1e}", flush=True)
    if not contest.agrees():
        print(f"{contest.name}: THE RESULTS DISAGREE")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"some of {', '.join(CONTESTS)}; * matches any text")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    names = [name for name in CONTESTS if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns)]
    if not names:
        parser.error("no workload matches")

    jax.config.update("jax_num_cpu_devices", 2)
    WORK.mkdir(parents=True, exist_ok=True)
    most, speeds, agree = limits(), {}, True
    if forced := os.environ.get("OPENBLAS_CORETYPE"):
        print(f"OPENBLAS_CORETYPE holds OpenBLAS to its {forced} kernels, so the matmuls' ratios may flatter tg")
    print("Each row: the median time, the speed over the fastest peer's, the share of the limit, and the error")
    for name in names:
        contest = CONTESTS[name]()
        contest.run(options.rounds)
        # A shared machine drifts, so its limits are the best that it has shown so far.
        most = {limit: max(most[limit], rate) for limit, rate in limits().items()}
        show(contest, most)
        agree &= contest.agrees()
        speeds[name] = contest.speed(next(each for each in contest.contestants if not each.is_peer))
    print(f"{CORES} cores, measured at {most['flops'] / 1e9:.0f} GFLOP/s and {most['bytes'] / 1e9:.1f} GB/s read")
    for group, members in (("matmuls", operations.NAMED), ("models", networks.MODELS)):
        if found := [speed for name, speed in speeds.items() if name in members]:
            print(
                f"{len(found)} {group}: geometric mean {statistics.geometric_mean(found):.2f}, least {min(found):.2f}"
            )
    if models := [name for name in names if name in networks.MODELS]:
        print(f"{'To the first result':24}{'ONNX Runtime':>21}{'tg-run':>21}")
        for name in models:
            print(footprint.row(name, min(options.rounds, 3)), flush=True)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
