"""Prints SBN's cost beside Keras's BatchNormalization, on each backend that is installed."""

import argparse
import json
import os
import platform
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

BACKENDS = {"jax": "jax", "tf-graph": "tensorflow", "tf-xla": "tensorflow", "torch": "torch"}
QUICK = ["epochs", "rows", "contexts"]
PARTS = [*QUICK, "unknown", "counts"]
PARTS += ["layers", "scaling", "steps", "views", "memory"]


def measure(mode: str, part: str, options: list[str], devices: set[str]) -> dict[str, float]:
    if part == "counts" and mode != "torch":
        return {}
    if part == "memory":
        # A process for each layer, since allocators keep what they once held.
        bn, sbn = (list(measure(mode, name, options, devices).values()) for name in ("bn", "sbn"))
        return {
            "Ten times the batch: memory": sbn[-1] / sbn[-2],
            "Peak training memory over BN's": sbn[-1] / bn[-1],
        }
    print(f"{mode}: {part}", file=sys.stderr)
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.cases", mode, part, *options],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "KERAS_BACKEND": BACKENDS[mode]},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"The {part} benchmark failed on {mode}:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    devices.add(f"{mode} on {result['device']}")
    return result["rows"]


def _cell(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.2f}"


def main() -> None:
    installed = [mode for mode, backend in BACKENDS.items() if util.find_spec(backend)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=installed, default=installed)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=4, help="to time each main comparison for")
    parser.add_argument("--quick", action="store_true", help=f"only {QUICK}: a minute per mode")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    args = parser.parse_args()
    if not installed:
        parser.error("no backend is installed: install the `tensorflow`, `jax` or `torch` extra")

    table: dict[str, dict[str, float]] = {}
    devices: set[str] = set()
    options = [str(args.seconds), "process_time" if args.cpu_time else "perf_counter"]
    for part in QUICK if args.quick else args.parts:
        for mode in args.modes:
            for title, value in measure(mode, part, options, devices).items():
                table.setdefault(title, {})[mode] = value

    packages = ["keras", *dict.fromkeys(BACKENDS[mode] for mode in args.modes)]
    print(", ".join(f"{name} {metadata.version(name)}" for name in packages))
    print(f"{platform.machine()}, {os.cpu_count()} cores; {', '.join(sorted(devices))}")
    print("Shares of Keras BN's median time, unless a row says otherwise.\n")
    print("| |", " | ".join(args.modes), "|")
    print("|---|" + "---:|" * len(args.modes))
    for title, values in table.items():
        cells = (_cell(values.get(mode)) for mode in args.modes)
        print(f"| {title} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
