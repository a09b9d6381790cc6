"""How the time and memory of `tg compile` grow when a job grows tenfold in one way."""

import os

from planning import ROOT, measure

# The flags of each kind of job, and the smaller of its two sizes.
JOBS = {
    "steps in a chain": ("-t dgx-h100 -D OPS={}", 10_000),
    "params": ("-t dgx-h100 -D PARAMS={}", 1000),
    "side of a matrix": ("-t dgx-h100 -D SIZE={}", 10_000),
    "GPUs": ("-t dgx-h100:{} -D SIZE=16384", 10_240),
    "CPU devices": ("-t cpu:{} -D SIZE=2048", 100),
}


def main() -> None:
    command = [
        str(ROOT / "target" / "release" / "tg"),
        "compile",
        str(ROOT / "benches" / "growth.tg"),
        "-o",
        os.devnull,
    ]
    for name, (flags, size) in JOBS.items():
        for count in (size, 10 * size):
            seconds, memory = measure([*command, "--spread", *flags.format(count).split()])
            print(f"{name:18}{count:8}{seconds:8.2f} s{memory:7.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
