"""What ptxas makes of a kernel: its resources, and the instructions of its main loop."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import triton

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
# For each multiprocessor, from the table of compute capabilities in the CUDA C++ Programming Guide.
REGISTERS, WARPS, BLOCKS, SHARED_KIB = 65536, 64, 32, {80: 164, 90: 228}
GROUPS = {
    "mma": "HMMA|HGMMA",
    "global": "LDG|STG|LDGSTS|UTMALDG",
    "shared": "LDSM|LDS|STS",
    "float": "FADD|FMUL|FFMA|FMNMX|FSEL|FSETP|MUFU|F2FP|F2F",
}


def flops(instruction: str) -> int:
    """For one warp."""
    if found := re.match(r"HMMA\.168(\d+)", instruction):
        return 2 * 16 * 8 * int(found[1])
    found = re.match(r"HGMMA\.64x(\d+)x(\d+)\.(?!F16$)", instruction)
    return 2 * 16 * int(found[1]) * int(found[2]) if found else 0


@dataclass
class Assembled:
    registers: int
    spilled: int
    shared: int
    warps: int
    # All of the kernel, if it multiplies no matrices.
    loop: list[str]
    # Whether ptxas has had to wait for each wgmma before it starts the next.
    is_serial: bool

    @property
    def flops(self) -> int:
        return sum(map(flops, self.loop))

    def mix(self) -> str:
        names = (instruction.split(".")[0] for instruction in self.loop)
        counts = Counter(
            next((key for key, its in GROUPS.items() if name in its.split("|")), "other") for name in names
        )
        return (
            ", ".join(f"{counts[group]} {group}" for group in [*GROUPS, "other"] if counts[group])
            + ", serialised" * self.is_serial
        )


def main_loop(listing: str) -> list[str]:
    """Of the innermost loops that multiply matrices, that with the fewest instructions for its work."""
    instructions: list[str] = []
    labels, loops = {}, []
    for label, name, operands in re.findall(
        r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([\w.]+)([^;]*);", listing, re.MULTILINE
    ):
        if label:
            labels[label] = len(instructions)
        elif name != "NOP":
            instructions.append(name)
            if name.startswith("BRA") and (target := re.search(r"\.L\w+", operands)) and target[0] in labels:
                loops.append(range(labels[target[0]], len(instructions)))
    # A wait that has failed jumps back from beyond the end, and is no loop of its own.
    bodies = [instructions[loop.start : loop.stop] for loop in loops]
    bodies = [body for body in bodies if any(map(flops, body)) and "EXIT" not in body]
    ends = [place for place, name in enumerate(instructions) if name == "EXIT"]
    return min(bodies, key=lambda body: len(body) / sum(map(flops, body)), default=instructions[: ends[-1] + 1])


def assemble(ptx: str, capability: int, shared: int) -> Assembled:
    def number(pattern: str, text: str) -> int:
        return sum(map(int, re.findall(pattern, text)))

    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder) / "kernel.ptx", Path(folder) / "kernel.cubin"
        source.write_text(ptx)
        target = re.findall(r"\.target (\w+)", ptx)[0]
        command: list[str | Path] = [TOOLS / "ptxas-blackwell", "-v", f"-arch={target}", source, "-o", cubin]
        log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        listing = subprocess.check_output([TOOLS / "nvdisasm", "-c", cubin], text=True)
    is_serial = "wgmma.mma_async instructions are serialized" in log

    registers, warps = number(r"Used (\d+) registers", log), number(r"\.reqntid (\d+)", ptx) // 32
    # A warp is given registers in lots of 256, and a block takes 1 KiB of shared memory besides its own.
    limits = [REGISTERS // (-(-registers // 8) * 256) // warps, SHARED_KIB[capability] * 1024 // (shared + 1024)]
    resident = warps * min(*limits, WARPS // warps, BLOCKS)
    return Assembled(
        registers, number(r"(\d+) bytes spill stores", log), shared, resident, main_loop(listing), is_serial
    )
