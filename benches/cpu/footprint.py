"""From the start of a process to a model's first result: the time, and the most memory that is resident."""

import statistics
import subprocess
import sys
import time

from contest import BINARIES, CORES, plan_path
from networks import files

# It prints when its imports are done, so that neither Python's time nor its memory counts against ONNX Runtime.
PEER = """
import sys, time, numpy, onnxruntime
resident = lambda name: next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name))
start, before = time.perf_counter(), resident("VmRSS")
settings = onnxruntime.SessionOptions()
settings.intra_op_num_threads = int(sys.argv[3])
onnxruntime.InferenceSession(sys.argv[1], settings).run(None, {"x": numpy.load(sys.argv[2])})
print(time.perf_counter() - start, resident("VmHWM") - before)
"""
# A process inherits the peak of the one that starts it, so a small one stands in between.
WAITER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(script: str, *arguments: object) -> tuple[float, float]:
    """Seconds and MiB."""
    time.sleep(0.1)
    seconds, kib = subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)]).split()
    return float(seconds), float(kib) / 1024


def row(name: str, rounds: int) -> str:
    export, inputs = files(name)
    ours = [BINARIES / "tg-run", plan_path(name, 1), "--inputs", inputs, "-o", "/dev/null"]
    runs = [(*measure(PEER, export, inputs, CORES), *measure(WAITER, *ours)) for _ in range(rounds)]
    their_time, their_memory, time_s, memory = map(statistics.median, zip(*runs))
    return f"{name:24}{their_time:8.2f} s{their_memory:7.0f} MiB{time_s:8.2f} s{memory:7.0f} MiB"
