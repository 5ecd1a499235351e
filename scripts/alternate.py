#!/usr/bin/env python3
"""Times waveattn and PyTorch in turns, for a machine whose speed drifts, such as a shared CPU.

Each workload takes PyTorch's fastest variant, and then several rounds in which both are timed
within a second or two. The speed-up is the median of the rounds' ratios. Flags that are not its
own go to peer.py.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peer

# PyTorch's idle threads spin for 0.2 s, and would take the processor from waveattn.
SPIN_SECONDS = 0.25


def waveattn_us(program: str, name: str, args: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.json"
        flags = {
            "--device": peer.describe(args.device)["device"],
            "--workloads": args.workloads,
            "--only": name,
            "--dtype": args.dtype,
            "--seconds": args.seconds,
            "--json": results,
        }
        command = [program, "bench", *(str(word) for flag in flags.items() for word in flag)]
        threads = {"RAYON_NUM_THREADS": str(args.threads)}
        try:
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | threads)
        except (OSError, subprocess.CalledProcessError) as error:
            peer.fail(str(error), status=3)
        record = json.loads(results.read_text())[0]
    if record["status"] != "timed":
        peer.fail(f"waveattn did not time {name}: {record['status']}", status=3)
    return float(record["median_us"])


def time_in_turns(
    workload: peer.Workload, own: argparse.Namespace, args: argparse.Namespace
) -> list[tuple[float, float]]:
    """waveattn's time and PyTorch's in each round."""
    stopwatch = peer.Stopwatch(args.device)
    fastest = peer.measure(workload.shape, args, stopwatch)
    if fastest["status"] != "timed":
        peer.fail(f"PyTorch did not time {workload.name}: {fastest['note']}", status=3)
    variant, layout = fastest["kernel"].split("/")
    chosen = {"backends": [variant.partition("+")[0]], "layouts": [layout]}
    narrowed = argparse.Namespace(**vars(args) | chosen)
    rounds = []
    for _ in range(own.rounds):
        theirs = peer.measure(workload.shape, narrowed, stopwatch)["median_us"]
        time.sleep(SPIN_SECONDS)
        rounds.append((waveattn_us(own.waveattn, workload.name, args), theirs))
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--waveattn", default="waveattn", help="the program")
    parser.add_argument("--rounds", type=int, default=15)
    own, sys.argv[1:] = parser.parse_known_args()
    args = peer.parse_arguments()
    if own.rounds < 2:
        peer.fail(f"--rounds is {own.rounds}, but must be at least 2")
    if args.json:
        peer.fail("--json is given, but this script only prints")
    workloads = peer.prepare(args)
    print(", ".join([*peer.describe(args.device).values(), args.dtype]))
    print(f"{'workload':<28}{'waveattn (us)':>14}{'PyTorch (us)':>14}  speed-up (quartiles)")
    groups: dict[str, list[float]] = {}
    for workload in workloads:
        rounds = time_in_turns(workload, own, args)
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        low, ratio, high = statistics.quantiles([b / a for a, b in rounds], method="inclusive")
        groups.setdefault(workload.group, []).append(ratio)
        times = f"{workload.name:<28}{ours:14.1f}{theirs:14.1f}"
        print(f"{times}  {ratio:.2f} ({low:.2f} to {high:.2f})", flush=True)
    for group, ratios in groups.items():
        print(f"{group or 'all'}: geometric mean {statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
