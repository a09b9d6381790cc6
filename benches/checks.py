"""What range checks cost: each model is timed as it is, and with `mode: "clip"`, which has no check."""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LAYERS = "param up: f32[256, 1024]; param down: f32[1024, 256];"
RECOMMENDER = f"""{LAYERS} param table: f32[1000000, 64];
entry main(ids: i32[512, 4, 32]) {{
    let bags = sum(take(table, IDS, axis: 0, mode: MODE), axis: 2);
    output y = relu(reshape(bags, [512, 256]) @ up) @ down;
}}"""
MODELS = {
    "512 tokens through one layer": f"""{LAYERS} param table: f32[50000, 256];
        entry main(ids: i32[512]) {{ output y = relu(take(table, ids, axis: 0, mode: MODE) @ up) @ down; }}""",
    "65,536 ids in bags, then one layer": RECOMMENDER.replace("IDS", "ids"),
    "the same, with computed ids": RECOMMENDER.replace("IDS", "ids + 1"),
}


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tg", type=Path, default=ROOT / "target" / "release" / "tg")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "model.tg")
        for name, text in MODELS.items():
            plans = {mode: Path(folder, f"{mode}.tgp") for mode in ["raise", "clip"]}
            for mode, plan in plans.items():
                source.write_text(text.replace("MODE", f'"{mode}"'))
                output(options.tg, "compile", source, "-o", plan)
            times: dict[str, list[float]] = {mode: [] for mode in plans}
            for turn in range(options.rounds):
                for mode in sorted(plans, reverse=turn % 2 == 1):
                    report = output(options.tg, "bench", plans[mode], "--random", "--steps", "100", "--json")
                    times[mode].append(json.loads(report)["median_s"])
            ratio = statistics.median(checked / plain for checked, plain in zip(times["raise"], times["clip"]))
            print(f"{name:36} {1e3 * statistics.median(times['clip']):6.2f} ms, and {ratio:.3f} times that with checks")


if __name__ == "__main__":
    main()
