"""PyTorch's FlexAttention, compiled."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch.nn.attention import flex_attention

from .call import Call
from .timing import HOPELESS, Contest, Run
from .workloads import BLOCK

# For prefill on NVIDIA's GPUs. PyTorch's own search would keep on disk a choice that it made
# while other processes had the GPU.
WIDE = {"BLOCK_M": 128, "BLOCK_N": 128, "num_warps": 8, "num_stages": 2}
TUNINGS: dict[str, dict[str, Any]] = {
    "+64x64": {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4, "num_stages": 3},
    "+128x128": WIDE,
    "+tma": {"USE_TMA": True},
    "+128x128+tma": {**WIDE, "USE_TMA": True},
}


def enter(contest: Contest, call: Call) -> None:
    shape = call.shape
    if not (shape.needs_mask() or shape.has_bias() or shape.variation.softcap):
        return
    median_us = contest.enter(call, call.name("flex"), lambda: set_up(call, {}))
    has_hope = median_us < math.inf and median_us < HOPELESS * contest.median_us(contest.winner)
    if has_hope and call.q.is_cuda and not torch.version.hip and shape.len_q >= BLOCK:
        for name, tuning in TUNINGS.items():
            contest.enter(call, call.name("flex" + name), functools.partial(set_up, call, tuning))


def set_up(call: Call, tuning: dict[str, Any]) -> Run:
    shape, variation, tensors = call.shape, call.shape.variation, call.padded
    options: dict[str, Any] = {"enable_gqa": call.group > 1, "kernel_options": tuning or None}
    if shape.has_bias() or variation.softcap:
        options["score_mod"] = lambda score, b, h, i, j: call.modify(score, b, h, i, j)
    if shape.needs_mask() or shape.causal:
        options["block_mask"] = flex_attention.create_block_mask(
            lambda b, h, i, j: call.keeps(b, h, i, j),
            shape.batch if variation.lengths or variation.mask == "padding" else None,
            None,
            shape.len_q,
            shape.len_k,
            device=call.device,
        )
    # Every workload's code stays compiled, so that it can be timed again.
    torch._dynamo.config.cache_size_limit = 1 << 16
    torch._dynamo.config.accumulated_cache_size_limit = 1 << 16
    attend = torch.compile(flex_attention.flex_attention, dynamic=False, fullgraph=True)
    return functools.partial(attend, *tensors, **options)
