"""waveattn itself, through its installed wheel, to be timed in the peers' process."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from .call import FP8, Call
from .timing import Contest, Run
from .workloads import BLOCK


def enter(contest: Contest, call: Call) -> str:
    """Returns the name of the kernel that ran."""
    waveattn = importlib.import_module("waveattn")
    contest.enter(call, "waveattn", lambda: set_up(waveattn.attention, call))
    return str(waveattn.last_kernel())


def set_up(attention: Any, call: Call) -> Run:
    shape, variation = call.shape, call.shape.variation
    options = masks(call) | {
        "causal": shape.causal,
        "window_left": shape.window_left,
        "softcap": variation.softcap,
        "alibi_slopes": call.slopes if variation.alibi else None,
        "batch_invariant": variation.batch_invariant,
    }
    q, k, v = call.q, call.k, call.v
    packed_q = shape.packed or variation.lengths == "chunk"
    if packed_q:
        options["cu_seqlens_q"] = call.starts_q
    else:
        q = call.padded_q.transpose(1, 2)
    if shape.page_size:
        k, v, options["block_table"], _ = call.paged(shape.page_size)
        k, v, options["kv_lens"] = k.transpose(1, 2), v.transpose(1, 2), call.lens_k
    elif shape.packed:
        options["cu_seqlens_k"] = call.starts_k
    else:
        k, v = (tensor.transpose(1, 2) for tensor in call.padded[1:])
        options["kv_lens"] = call.lens_k if variation.lengths else None
    if shape.is_fp8():
        k, v = k.to(FP8), v.to(FP8)
    if packed_q:
        return lambda: attention(q, k, v, **options)
    return lambda: attention(q, k, v, **options).transpose(1, 2)


def masks(call: Call) -> dict[str, Any]:
    shape = call.shape
    b, i, j = (torch.arange(n, device=call.device) for n in (shape.batch, shape.len_q, shape.len_k))
    match shape.variation.mask:
        case "bias":
            return {"mask": call.bias[None]}
        case "padding":
            return {"mask": call.mask_keeps(b[:, None], i, j)[:, None, None]}
        case "documents":
            return {"mask": call.mask_keeps(b, i[:, None], j)[None, None]}
        case "blocks":
            kept = call.mask_keeps(b, i[::BLOCK, None], j[::BLOCK])
            return {"block_mask": kept[None, None], "mask_block": (BLOCK, BLOCK)}
    return {}
