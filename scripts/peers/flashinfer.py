"""FlashInfer, on paged or ragged batches. It compiles each module on first use."""

from __future__ import annotations

import functools
import importlib

import torch

from .call import Call
from .timing import Contest, Run, expect_nvidia

# For a ragged workload that has no pages of its own.
PAGE_SIZE = 16
WORKSPACE_BYTES = 256 << 20


def enter(contest: Contest, call: Call) -> None:
    shape, variation = call.shape, call.shape.variation
    # Its ALiBi has slopes of its own.
    if not (shape.page_size or variation.lengths) or variation.alibi or variation.mask:
        return
    # Decode on tensor cores runs the module of "fa2". That of "fa3" is for Hopper.
    for kernels in ["decode"] if shape.len_q == 1 else ["fa2", "fa3"]:
        contest.enter(call, f"flashinfer+{kernels}", functools.partial(set_up, call, kernels))


def set_up(call: Call, kernels: str) -> Run:
    expect_nvidia(call)
    shape = call.shape
    if call.q.dtype == torch.float32 or shape.head_dim != shape.head_dim_v:
        raise NotImplementedError("it is set up only for 16-bit types and equal head sizes")
    if kernels == "fa3" and torch.cuda.get_device_capability(call.device)[0] != 9:
        raise NotImplementedError("it needs a Hopper GPU")
    flashinfer = importlib.import_module("flashinfer")
    size = shape.page_size or PAGE_SIZE
    k, v, table, used = call.paged(size)
    layout, cache = "HND", (k, v)
    if call.layout == "bshd":
        layout, cache = "NHD", (k.transpose(1, 2), v.transpose(1, 2))
    starts = torch.nn.functional.pad(used.sum(dim=1).cumsum(dim=0), (1, 0)).int()
    pages = [starts, table[used], (call.lens_k - 1) % size + 1]
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=call.device)
    if kernels == "decode":
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, layout, use_tensor_cores=True
        )
        plan = wrapper.plan
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, layout, backend=kernels)
        plan = functools.partial(wrapper.plan, call.starts_q, causal=shape.causal)
    plan(
        *pages,
        shape.heads_q,
        shape.heads_kv,
        shape.head_dim,
        size,
        window_left=-1 if shape.window_left is None else shape.window_left,
        logits_soft_cap=float(shape.variation.softcap or 0),
        q_data_type=call.q.dtype,
    )
    # Without `out`, prefill would zero a new one in each run.
    return functools.partial(wrapper.run, call.q, cache, out=torch.zeros_like(call.q))
