#!/usr/bin/env python3
"""Times the peers' attention on waveattn's workloads, by the method of `waveattn bench`.

Every back end of scaled_dot_product_attention is tried in both memory layouts, and FlexAttention
where is_causal cannot say all that the call needs. So are FlashAttention-3 and FlashInfer, if they
can be imported. The fastest that gives the right result counts. For an fp8 cache the one peer is
FlashAttention-3. It needs only PyTorch, and writes JSON for `waveattn bench --compare`.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import gc
import importlib.util
import json
import os
import platform
import statistics
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from peers import fa3, flashinfer, flex, sdpa
from peers.call import Call
from peers.timing import Contest, Stopwatch, first_line
from peers.workloads import RUN_BYTES, Shape, Workload, read

RESULTS_VERSION = 1
DATA = Path(__file__).resolve().parent.parent / "data"
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
BACKENDS: dict[str, Callable[[Contest, Call], None]] = {
    "fa3": fa3.enter,
    "flashinfer": flashinfer.enter,
    **{name: functools.partial(sdpa.enter, name) for name in sdpa.BACKENDS},
    "flex": flex.enter,
}


def fail(message: str, status: int = 2) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def read_workloads(path: Path) -> list[Workload]:
    try:
        return read(path)
    except OSError as error:
        fail(f"{path}: {error.strerror}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        fail(
            f"{path} is not a plain comma-separated table ({error!r}). waveattn reads more forms: "
            "run `waveattn bench --workloads CSV --json FILE` and give FILE here"
        )


def measure(shape: Shape, args: argparse.Namespace, contest: Contest) -> dict[str, Any]:
    """Enters every variant in the contest, and gives the outcome as the fields of a result."""
    status, note = "unsupported", "no back end ran"
    layouts, backends = args.layouts, args.backends
    if not shape.has_peer(args.dtype):
        layouts, note = [], "no peer takes these types of K and V"
    elif shape.is_fp8():
        backends = [backend for backend in backends if backend == "fa3"]
    try:
        for layout in layouts:
            call = Call(shape, layout, DTYPES[args.dtype], args.device)
            for backend in backends:
                # FlexAttention compiles for each layout, which takes longer than all the timing.
                if backend != "flex" or layout == args.layouts[0]:
                    BACKENDS[backend](contest, call)
            # The losers' memory is left to the next call, and to other processes.
            del call
            gc.collect()
            torch.cuda.empty_cache()
    except Exception as error:
        note = first_line(error)
        status = "too-large" if "memory" in note and "illegal" not in note else "failed"
    if contest.winner:
        timed = figures(shape, args.dtype, contest.times[contest.winner])
        variants = {name: contest.median_us(name) for name in contest.times}
        result = {"status": "timed", "kernel": contest.winner, **timed, "variants_us": variants}
    else:
        untimed = dict.fromkeys(["kernel", "median_us", "tflops", "gbps"])
        result = {**untimed, "status": status, "note": note}
    return {**result, "refused": contest.refusals}


def figures(shape: Shape, dtype: str, times_us: list[float]) -> dict[str, Any]:
    runs, median_us = sorted(times_us), statistics.median(times_us)
    return {
        "median_us": median_us,
        "spread": (runs[3 * len(runs) // 4] - runs[len(runs) // 4]) / median_us,
        "runs": len(runs),
        "tflops": shape.flops() / median_us / 1e6,
        "gbps": shape.bytes(DTYPES[dtype].itemsize) / median_us / 1e3,
    }


def record(workload: Workload, dtype: str, about: dict[str, str]) -> dict[str, Any]:
    """A result without its outcome."""
    return {"version": RESULTS_VERSION, **workload.to_json(), "dtype": dtype, **about}


def save(records: list[dict[str, Any]], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(records, indent=2) + "\n")


def describe(device: Any) -> dict[str, str]:
    program = {"program": f"PyTorch {torch.__version__}"}
    if device.type == "cpu":
        card = platform.processor() or platform.machine()
        with contextlib.suppress(OSError, StopIteration):
            lines = Path("/proc/cpuinfo").read_text().splitlines()
            card = next(line.split(":")[1].strip() for line in lines if "model name" in line)
        driver = f"{torch.get_num_threads()} threads"
        return {**program, "device": "cpu", "card": card, "driver": driver}
    kind = "hip" if torch.version.hip else "cuda"
    driver = f"ROCm {torch.version.hip}"
    if kind == "cuda":
        driver = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        for name, modules in (("FlashAttention-3", fa3.MODULES), ("FlashInfer", ["flashinfer"])):
            if any(map(importlib.util.find_spec, modules)):
                program["program"] += f" and {name}"
    card = torch.cuda.get_device_name(device)
    return {**program, "device": f"{kind}:{device.index}", "card": card, "driver": driver}


def open_device(name: str) -> Any:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, _, number = ("cuda:0" if name == "auto" else name).partition(":")
    if kind not in ("hip", "cuda") or not number.isdigit():
        fail(f"--device is {name}, but must be auto, cpu, hip:N or cuda:N")
    if int(number) >= torch.cuda.device_count():
        fail(f"PyTorch {torch.__version__} sees no {name}", status=3)
    # PyTorch calls a Radeon a CUDA device too.
    torch.cuda.set_device(int(number))
    return torch.device("cuda", int(number))


def parse_arguments() -> argparse.Namespace:
    backends, layouts = list(BACKENDS), ["bhsd", "bshd"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="auto, cpu, hip:N or cuda:N")
    parser.add_argument("--workloads", type=Path, help="a plain CSV, or waveattn bench's JSON")
    parser.add_argument("--only", help="names or groups of workloads, separated by commas")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--k-type", choices=RUN_BYTES, help="the type of every workload's K")
    parser.add_argument("--v-type", choices=RUN_BYTES, help="the same for V")
    parser.add_argument("--json", type=Path, help="write the results to this file")
    parser.add_argument("--backends", nargs="+", choices=backends, default=backends)
    parser.add_argument("--layouts", nargs="+", choices=layouts, default=layouts)
    parser.add_argument("--seconds", type=float, help="for each variant (GPU 0.2, CPU 1)")
    parser.add_argument("--threads", type=int, help="on the CPU (default: as many as waveattn)")
    args = parser.parse_args()
    args.device = open_device(args.device)
    args.threads = args.threads or default_threads()
    on_cpu = args.device.type == "cpu"
    args.seconds = args.seconds or (1.0 if on_cpu else 0.2)
    args.workloads = args.workloads or DATA / ("workloads-cpu.csv" if on_cpu else "workloads.csv")
    if args.json and not os.access(args.json.parent, os.W_OK):
        fail(f"cannot write {args.json}")
    return args


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(os.environ.get("RAYON_NUM_THREADS") or cores or 1)


def prepare(args: argparse.Namespace) -> list[Workload]:
    """Sets PyTorch up for timing, and returns the workloads that were asked for."""
    workloads = read_workloads(args.workloads)
    if args.only:
        wanted = set(args.only.split(","))
        if unknown := wanted - {label for w in workloads for label in (w.name, w.group)}:
            fail(f"no workload or group is named {', '.join(sorted(unknown))}")
        workloads = [w for w in workloads if wanted & {w.name, w.group}]
    types = {name: getattr(args, name) for name in ("k_type", "v_type") if getattr(args, name)}
    replace = dataclasses.replace
    workloads = [replace(w, shape=replace(w.shape, **types)) for w in workloads]
    # A back end that refuses a call warns at length. The JSON has each refusal.
    warnings.simplefilter("ignore")
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    return workloads


def main() -> None:
    args = parse_arguments()
    workloads = prepare(args)
    about, stopwatch, records = describe(args.device), Stopwatch(args.device), []
    print(", ".join([*about.values(), args.dtype]))
    for workload in workloads:
        result = measure(workload.shape, args, Contest(stopwatch, args.seconds))
        records.append(record(workload, args.dtype, about) | result)
        line = "{status}: {note}"
        if result["status"] == "timed":
            line = "{median_us:11.1f} us {tflops:9.3f} TFLOP/s {gbps:8.1f} GB/s  {kernel}"
        print(f"{workload.name:<28}", line.format(**result), flush=True)
        # After each workload, so that an interrupted run keeps what it has.
        save(records, args.json)


if __name__ == "__main__":
    main()
