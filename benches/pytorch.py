"""`tg.compile` beside `torch.compile` with Inductor, the cost of a call from Python, and planning on the meta device.

Both compilers start with an empty cache. It exits with status 1 if results disagree, and never because of a time.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tg
import torch
import transformers
from planning import ROOT, SMALL

sys.path.append(str(Path(__file__).with_name("cpu")))

from networks import MODELS, FirstOutput


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def median_call(function: Callable[[Any], Any], x: Any) -> float:
    """The pause lets the other's threads stop spinning."""
    time.sleep(0.05)
    return statistics.median(timed(lambda: function(x))[0] for _ in range(3))


def contest(name: str, rounds: int) -> float:
    source, kind, shape = MODELS[name]
    model = FirstOutput(source, kind).eval()
    x = torch.randint(30000, shape) if len(shape) == 2 else torch.randn(shape)
    torch.compiler.reset()
    compiling, own = timed(lambda: tg.compile(model, (x,)))
    first_call, found = timed(lambda: own(x))
    peer = torch.compile(model, dynamic=False)
    peer_first, expected = timed(lambda: peer(x))
    if not (found - expected).abs().max() <= 1e-4 * expected.abs().max():
        raise SystemExit(f"{name}: the results disagree")
    times = [(median_call(own, x), median_call(peer, x)) for _ in range(rounds)]
    ours, theirs = (statistics.median(each) * 1e3 for each in zip(*times, strict=True))
    speed = statistics.median(other / mine for mine, other in times)
    print(
        f"{name:18}{ours:8.1f} ms{theirs:8.1f} ms{speed:7.2f}{compiling + first_call:8.1f} s{peer_first:8.1f} s",
        flush=True,
    )
    return speed


def call_overhead() -> None:
    """The whole call of a module that computes next to nothing. A call looks at each submodule and parameter."""
    for layers in (1, 100):
        model = torch.nn.Sequential(*[torch.nn.Linear(1, 1) for _ in range(layers)]).eval()
        x = torch.ones(1)
        fast = tg.compile(model, (x,))
        session = fast._loaded[-1].loaded()
        calls: list[Callable[[], Any]] = [
            lambda: fast(x),  # noqa: B023
            lambda: session.call("main", [(x.data_ptr(), x.nbytes)]),  # noqa: B023
        ]
        whole, native = (min(timeit.repeat(call, number=2000, repeat=5)) / 2000 * 1e6 for call in calls)
        print(f"A call with {2 * layers} parameters takes {whole:.1f} µs, of which {native:.1f} are the runtime's")


def meta_planning() -> None:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False)).eval()
        ids = torch.zeros(64, 8192, dtype=torch.long)
    model = model.to(torch.bfloat16)
    seconds, plan = timed(lambda: tg.from_torch(model, (ids,)).plan("dgx-h100:64"))
    constants = [*SMALL.split(), "LAYERS=32", "B=64"]
    by_hand = tg.open(ROOT / "examples" / "llama.tg", entry="forward", constants=constants).plan("dgx-h100:64")
    own, other = (each.report()["entries"][0]["time_s"] for each in (plan, by_hand))
    print(f"Llama-3 8B on 64 H100s: planned in {seconds:.1f} s; predicted {own:.3f} s, {own / other:.3f} of llama.tg's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as caches, torch.no_grad():
        os.environ.update(TG_CACHE_DIR=f"{caches}/tg", TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor")
        call_overhead()
        meta_planning()
        print(f"{'A call:':18}{'tg':>11}{'Inductor':>11}{'speed':>7}{'first, tg':>10}{'Inductor':>10}")
        if speeds := [contest(name, options.rounds) for name in options.models]:
            print(f"Geometric mean {statistics.geometric_mean(speeds):.2f}")


if __name__ == "__main__":
    main()
