"""Times tg and its peers in turn, on the same cores and inputs, after checking that their results agree."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "target" / "bench"
BINARIES = ROOT / "target" / "release"
CORES = len(os.sched_getaffinity(0))
# Of the largest element of the expected result.
TOLERANCE = 1e-4
# Each contestant's turn lasts about this long, and has at least so many calls.
TURN_S = 0.5
LEAST_CALLS = 3
# The peers' threads spin for a while after a call, and would slow the next contestant.
PAUSE_S = 0.25

Array = NDArray[Any]


def tg(*arguments: object) -> Any:
    """The JSON that a command prints."""
    command = [str(BINARIES / "tg"), *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@dataclass
class Contestant:
    name: str
    result: Array
    # Makes so many calls after a warm-up, and gives their median time.
    timer: Callable[[int], float]
    times: list[float] = field(default_factory=list)

    @property
    def is_peer(self) -> bool:
        return not self.name.startswith("cpu:")

    @property
    def median(self) -> float:
        return statistics.median(self.times)


def peer(name: str, call: Callable[[], Any]) -> Contestant:
    """A function whose result is ready when it returns."""

    def timer(calls: int) -> float:
        times = []
        for _ in range(1 + calls):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    return Contestant(name, np.array(call()), timer)


def plan_path(name: str, devices: int) -> Path:
    return WORK / f"{name}.{devices}.tgp"


def own(name: str, model: list[object], data: list[object], devices: int, steps: int = 1) -> tuple[Contestant, float]:
    """A model on so many CPU devices with its one output after `steps` calls, and the busiest device's flops."""
    plan, output = plan_path(name, devices), WORK / "output.npy"
    report = tg("compile", *model, "-t", f"cpu:{devices}", "--spread", "-o", plan)
    tg("run", plan, *data, "--steps", steps, "-o", output)

    def timer(calls: int) -> float:
        return float(tg("bench", plan, *data, "--steps", calls)["median_s"])

    return Contestant(f"cpu:{devices}", np.load(output), timer), float(report["entries"][0]["flops"])


@dataclass
class Contest:
    name: str
    # The first has the expected result.
    contestants: list[Contestant]
    # The least work that a call needs: what limits it, and how much of that.
    limit: str
    work: float
    tolerance: float = TOLERANCE

    def error(self, contestant: Contestant) -> float:
        expected = self.contestants[0].result
        return float(np.abs(contestant.result.reshape(expected.shape) - expected).max() / np.abs(expected).max())

    def agrees(self) -> bool:
        return all(self.error(each) <= self.tolerance for each in self.contestants)

    def run(self, rounds: int) -> None:
        calls = [max(LEAST_CALLS, round(TURN_S / each.timer(1))) for each in self.contestants]
        for _ in range(rounds):
            for each, count in zip(self.contestants, calls):
                time.sleep(PAUSE_S)
                each.times.append(each.timer(count))

    def fastest_peer(self) -> Contestant:
        return min((each for each in self.contestants if each.is_peer), key=lambda each: each.median)

    def speed(self, contestant: Contestant) -> float:
        """How many times as fast as the fastest peer it is: the median over the rounds, since the machine drifts."""
        return statistics.median(theirs / ours for theirs, ours in zip(self.fastest_peer().times, contestant.times))
