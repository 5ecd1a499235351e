#!/usr/bin/env python3
"""Times waveattn and the fastest peer in turns, for a machine whose speed drifts.

Each workload's fastest peer is found and set up once. On the CPU, or with --wheel, each workload
then has its own rounds. Otherwise a round takes every workload, in one run of `waveattn bench`. The
speed-up is the median of the rounds' ratios. Flags that are not its own go to peer.py, and --json
writes the peers' results.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peer
from peers import wheel
from peers.call import Call
from peers.timing import Contest, Stopwatch, first_line
from peers.workloads import Workload

# PyTorch's idle threads spin for 0.2 s, and would take the processor from waveattn. A GPU rests
# between the peers' workloads, as it does while `bench` makes its next case.
REST_SECONDS = 0.25

# waveattn's results, by name.
Records = dict[str, dict[str, Any]]


@dataclass
class Row:
    workload: Workload
    result: dict[str, Any]
    # Why it left the rounds.
    trouble: str = ""
    ours: list[dict[str, Any]] = field(default_factory=list)
    theirs: list[list[float]] = field(default_factory=list)

    def ratios(self) -> list[float]:
        rounds = zip(self.ours, self.theirs, strict=True)
        return [statistics.median(theirs) / ours["median_us"] for ours, theirs in rounds]

    def our_middle(self) -> dict[str, Any]:
        return sorted(self.ours, key=lambda record: record["median_us"])[len(self.ours) // 2]

    def line(self) -> str:
        if self.trouble:
            return f"{self.workload.name:<28}{self.trouble}"
        low, ratio, high = statistics.quantiles(self.ratios(), method="inclusive")
        ours, theirs = self.our_middle()["median_us"], self.result["median_us"]
        speed_up = f"{ratio:.2f} ({low:.2f} to {high:.2f})"
        times = f"{self.workload.name:<28}{ours:14.1f}{theirs:14.1f}"
        return f"{times}  {speed_up:<20}  {self.result['kernel']}"


def bench(program: str, args: argparse.Namespace, names: list[str]) -> Records:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.json"
        flags = {
            "--device": args.about["device"],
            "--workloads": args.workloads,
            "--only": ",".join(names),
            "--dtype": args.dtype,
            "--k-type": args.k_type,
            "--v-type": args.v_type,
            "--seconds": args.seconds,
            "--json": results,
        }
        given = [flag for flag in flags.items() if flag[1]]
        command = [program, "bench", *(str(word) for flag in given for word in flag)]
        threads = {"RAYON_NUM_THREADS": str(args.threads)}
        try:
            # If only some workloads fail, it still writes them all.
            done = subprocess.run(command, stdout=subprocess.DEVNULL, env=os.environ | threads)
            if not results.exists():
                done.check_returncode()
            return {record["name"]: record for record in json.loads(results.read_text())}
        except (OSError, subprocess.CalledProcessError) as error:
            peer.fail(str(error), status=3)


def through_wheel(
    workload: Workload, stopwatch: Stopwatch, args: argparse.Namespace
) -> Callable[[list[str]], Records]:
    """Sets the workload up, and returns what times it."""
    contest, shape = Contest(stopwatch, args.seconds), workload.shape
    try:
        call = Call(shape, args.layouts[0], peer.DTYPES[args.dtype], args.device)
        kernel = wheel.enter(contest, call)
    except Exception as error:
        contest.refusals["waveattn"] = first_line(error)
    if not contest.winner:
        return lambda _: {workload.name: {"status": "; ".join(contest.refusals.values())}}
    record = peer.record(workload, args.dtype, args.about)
    record |= {"program": "waveattn", "status": "timed", "kernel": kernel}
    return lambda _: {workload.name: record | peer.figures(shape, args.dtype, contest.rerun())}


def time_in_turns(
    workloads: list[Workload], own: argparse.Namespace, args: argparse.Namespace
) -> list[Row]:
    stopwatch = Stopwatch(args.device)
    contests = {w.name: Contest(stopwatch, args.seconds) for w in workloads}
    rows = [Row(w, peer.measure(w.shape, args, contests[w.name])) for w in workloads]
    for row in rows:
        if row.result["status"] != "timed":
            row.trouble = f"no peer was timed: {row.result['note']}"
    time_ours: Callable[[list[str]], Records] = functools.partial(bench, own.waveattn, args)
    if own.wheel:
        time_ours = through_wheel(workloads[0], stopwatch, args)
    for _ in range(own.rounds):
        for row in (row for row in rows if not row.trouble):
            try:
                row.theirs.append(contests[row.workload.name].rerun())
            except Exception as error:
                row.trouble = f"{row.result['kernel']} failed: {first_line(error)}"
            if not own.wheel or args.device.type == "cpu":
                time.sleep(REST_SECONDS)
        running = {row.workload.name: row for row in rows if not row.trouble}
        records = time_ours(list(running)) if running else {}
        for name, row in running.items():
            status = records.get(name, {}).get("status", "not-run")
            if status == "timed":
                row.ours.append(records[name])
            else:
                row.trouble = f"waveattn was not timed: {status}"
    for row in (row for row in rows if row.theirs):
        middle = sorted(row.theirs, key=statistics.median)[len(row.theirs) // 2]
        row.result |= peer.figures(row.workload.shape, args.dtype, middle)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--waveattn", default="waveattn", help="the program")
    parser.add_argument("--wheel", action="store_true", help="call the wheel, in this process")
    parser.add_argument("--our-json", type=Path, help="write waveattn's results to this file")
    parser.add_argument("--rounds", type=int, help="default: 5 on a GPU, 15 on the CPU")
    own, sys.argv[1:] = parser.parse_known_args()
    args = peer.parse_arguments()
    on_cpu = args.device.type == "cpu"
    if own.rounds is None:
        own.rounds = 15 if on_cpu else 5
    if own.rounds < 2:
        peer.fail(f"--rounds is {own.rounds}, but must be at least 2")
    if own.our_json and not os.access(own.our_json.parent, os.W_OK):
        peer.fail(f"cannot write {own.our_json}")
    workloads = peer.prepare(args)
    if alone := [w.name for w in workloads if not w.shape.has_peer(args.dtype)]:
        print(f"left out, as no peer takes their types: {', '.join(alone)}")
        workloads = [w for w in workloads if w.name not in alone]
    if not workloads:
        peer.fail("no workload has a peer")
    args.about = peer.describe(args.device)
    print(", ".join([*args.about.values(), args.dtype]))
    print(f"{'workload':<28}{'waveattn (us)':>14}{'peer (us)':>14}  speed-up (quartiles)  peer")
    rows: list[Row] = []
    for together in [[workload] for workload in workloads] if on_cpu or own.wheel else [workloads]:
        for row in time_in_turns(together, own, args):
            print(row.line(), flush=True)
            rows.append(row)
        records = [peer.record(row.workload, args.dtype, args.about) | row.result for row in rows]
        peer.save(records, args.json)
        peer.save([row.our_middle() for row in rows if row.ours], own.our_json)
    groups: dict[str, list[float]] = {}
    for row in (row for row in rows if not row.trouble):
        groups.setdefault(row.workload.group, []).append(statistics.median(row.ratios()))
    for group, ratios in groups.items():
        print(f"{group or 'all'}: geometric mean {statistics.geometric_mean(ratios):.3f}")
    if untimed := [row.workload.name for row in rows if row.trouble]:
        peer.fail(f"the means leave out {', '.join(untimed)}", status=3)


if __name__ == "__main__":
    main()
