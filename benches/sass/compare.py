"""Assembles tg's GPU kernels and Triton's with one ptxas, and prints what each takes. It needs no GPU, and times nothing.

Triton gets a few settings for each kernel. The one that is shown spills least, keeps its wgmmas asynchronous, and then
has the shortest main loop.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kernels
import triton
from assembled import Assembled, assemble
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "target" / "bench"
TOPOLOGIES = {80: "dgx-a100:1", 90: "dgx-h100:1"}
SIZE = 4096


@dataclass
class Case:
    name: str
    source: str
    # Each with its function, the types of its arguments, its constants, its warps and its stages.
    peers: list[tuple[Any, list[str], dict[str, int], int, int]]
    flags: tuple[str, ...] = ()
    # Which of the plan's kernels of that form it is.
    kernel: int = 0


def matmul(capability: int, dtype: str, transposed: bool) -> Case:
    product, square = 'einsum("mk,nk->mn", a, b)' if transposed else "a @ b", f"{dtype}[{SIZE}, {SIZE}]"
    constants, element = {"SIZE": SIZE, "TRANSPOSED": transposed}, dtype.replace("f32", "fp32")
    if capability == 90:
        shapes = [[128, 64], [256, 64] if transposed else [64, 256], [128, 256]]
        own = (kernels.mapped_matmul, [f"tensordesc<{element}{shape}>" for shape in shapes], constants)
    else:
        own = (kernels.matmul, [f"*{element}"] * 3, constants | {"DEPTH": 32 if dtype == "f32" else 64})
    name = f"matmul {dtype.replace('f32', 'tf32')} a @ b{'.T' * transposed}"
    return Case(name, f"entry main(a: {square}, b: {square}) {{ output c = {product}; }}", [(*own, 8, 3)], ("--tf32",))


def attention(width: int) -> Case:
    ports = ", ".join(f"{name}: bf16[1, 32, {SIZE}, {width}]" for name in "qkv")
    settings = [({"SIZE": SIZE, "WIDTH": width, "TERMS": terms}, warps) for terms in (64, 128) for warps in (4, 8)]
    own = [(kernels.attention, ["*bf16"] * 4, constants, warps, 2) for constants, warps in settings]
    return Case(
        f"causal attention {width}", f"entry main({ports}) {{ output y = attention(q, k, v, causal: true); }}", own
    )


def gradients(width: int) -> Iterator[Case]:

    ports = ", ".join(f"{name}: bf16[1, 32, {SIZE}, {width}]" for name in "qkvg")
    source = f"entry main({ports}) {{ output d = grad(sum(attention(q, k, v, causal: true) * g), [q, k, v]); }}"
    for results, function in enumerate((kernels.by_queries, kernels.by_keys), 1):
        types = ["*bf16"] * 4 + ["*fp32"] * 2 + ["*bf16"] * results
        own = [(function, types, {"SIZE": SIZE, "WIDTH": width, "TERMS": terms}, 8, 2) for terms in (32, 64, 128)]
        yield Case(f"gradient {function.__name__.replace('_', ' ')} {width}", source, own, kernel=results)


def cases(capability: int) -> Iterator[Case]:
    for dtype in ("bf16", "f32")[: 1 + (capability == 80)]:
        yield from (matmul(capability, dtype, transposed) for transposed in (False, True))
    yield from map(attention, (64, 128))
    yield from gradients(128)
    source = f"entry main(x: f32[{SIZE}, {SIZE}]) {{ output y = softmax(x, axis: 1); }}"
    yield Case("softmax f32", source, [(kernels.softmax, ["*fp32"] * 2, {"SIZE": SIZE}, 8, 1)])
    source = f"entry main(x: bf16[{SIZE}, {SIZE}], w: bf16[{SIZE}]) {{ output y = rms_norm(x, w); }}"
    yield Case("RMS norm bf16", source, [(kernels.rms_norm, ["*bf16"] * 3, {"SIZE": SIZE}, 4, 1)])


def ours(binary: Path, case: Case, capability: int) -> Assembled:
    def tg(*arguments: object) -> str:
        return subprocess.check_output([binary, *map(str, arguments)], text=True)

    source, plan = WORK / "kernel.tg", WORK / "kernel.tgp"
    source.write_text(case.source)
    tg("compile", source, "-t", TOPOLOGIES[capability], *case.flags, "-o", plan)
    every = re.findall(r"kernel (k\d+_(\w+)):.*\n.* (\d+) B of shared memory", tg("inspect", plan))
    name, _, shared = [own for own in every if own[1] == every[0][1]][case.kernel]
    tg("inspect", plan, "--emit", "ptx", "-o", WORK / "ptx")
    return assemble((WORK / "ptx" / f"{name}.ptx").read_text(), capability, int(shared))


def theirs(case: Case, capability: int) -> Assembled:
    def one(function: Any, types: list[str], constants: dict[str, int], warps: int, stages: int) -> Assembled:
        signature = dict(zip(function.arg_names, types)) | dict.fromkeys(function.arg_names[len(types) :], "constexpr")
        aligned = {(number,): [["tt.divisibility", 16]] for number, own in enumerate(types) if own.startswith("*")}
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
        compiled = triton.compile(
            ASTSource(function, signature, constants, aligned), GPUTarget("cuda", capability, 32), options
        )
        return assemble(compiled.asm["ptx"], capability, compiled.metadata.shared)

    return min(
        (one(*peer) for peer in case.peers),
        key=lambda own: (own.spilled, own.is_serial, len(own.loop) / max(own.flops, 1)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="show only the kernels whose names have this in them")
    parser.add_argument("--tg", type=Path, default=ROOT / "target" / "release" / "tg")
    options = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    print(
        f"{'':38}{'registers':>10}{'spilled':>8}{'shared':>8}{'warps':>6}{'loop':>6}{'per Mflop':>10}  mix of the loop"
    )
    for capability in TOPOLOGIES:
        for case in (case for case in cases(capability) if options.pattern in case.name):
            for title, own in (
                (f"sm_{capability} {case.name}", ours(options.tg, case, capability)),
                ("", theirs(case, capability)),
            ):
                density = f"{len(own.loop) / own.flops * 1e6:.0f}" if own.flops else ""
                figures = f"{own.registers:10}{own.spilled:8}{own.shared:8}{own.warps:6}{len(own.loop):6}{density:>10}"
                print(f"{title:31}{'tg' if title else 'Triton':7}{figures}  {own.mix()}", flush=True)
    print("Warps are those resident on a multiprocessor. Without matrix instructions, the loop is the whole kernel.")


if __name__ == "__main__":
    main()
