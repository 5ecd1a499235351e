"""FlashAttention-3."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
from typing import Any

import torch

from .call import FP8, Call
from .timing import Contest, Run, expect_nvidia

# Its authors' module, and that of the `fa3-fwd` package.
MODULES = ("flash_attn_interface", "fa3_fwd_interface")
# It takes wider heads only as a latent part and a rotary part.
MOST_HEAD_DIM = 256


def enter(contest: Contest, call: Call) -> None:
    shape = call.shape
    if shape.variation.alibi or shape.variation.mask:
        return

    def enter_ragged(name: str, page_size: int | None) -> float:
        return min(
            contest.enter(call, name + suffix, functools.partial(ragged, call, page_size, planned))
            for suffix, planned in (("", False), ("+planned", True))
        )

    # A build may lack pages.
    if shape.page_size and enter_ragged("fa3", shape.page_size) < math.inf:
        return
    if shape.variation.lengths:
        enter_ragged(call.name("fa3"), None)
    else:
        contest.enter(call, call.name("fa3"), lambda: dense(call))


def module(call: Call) -> Any:
    expect_nvidia(call)
    return importlib.import_module(next(filter(importlib.util.find_spec, MODULES), MODULES[0]))


def arguments(call: Call, q: Any, k: Any, v: Any) -> dict[str, Any]:
    shape = call.shape
    tensors = {}
    if shape.is_fp8():
        # It takes fp8 keys and values only with fp8 queries.
        q, k, v = (tensor.to(FP8) for tensor in (q, k, v))
        for name in ("q_descale", "k_descale", "v_descale"):
            tensors[name] = torch.ones(shape.batch, shape.heads_kv, device=call.device)
    tensors |= {"q": q, "k": k, "v": v}
    if shape.v_in_k and shape.head_dim > MOST_HEAD_DIM:
        latent = shape.head_dim_v
        tensors |= {"qv": q[..., :latent], "q": q[..., latent:], "k": k[..., latent:]}
    return tensors | {
        "softmax_scale": shape.head_dim**-0.5,
        "causal": shape.causal,
        "softcap": float(shape.variation.softcap or 0),
        # Lets it choose. By default it never splits.
        "num_splits": 0,
    }


def window(call: Call) -> tuple[int, int]:
    return -1 if call.shape.window_left is None else call.shape.window_left, -1


def dense(call: Call) -> Run:
    attend = module(call).flash_attn_func
    options = arguments(call, *(tensor.transpose(1, 2) for tensor in call.padded))
    options["window_size"] = window(call)
    return lambda: attend(**options).transpose(1, 2)


def ragged(call: Call, page_size: int | None, planned: bool) -> Run:
    """Packed queries on packed or paged keys. A planned call's work is divided beforehand."""
    fa3, shape = module(call), call.shape
    if page_size:
        k, v, table, _ = call.paged(page_size)
        options = arguments(call, call.q, k.transpose(1, 2), v.transpose(1, 2))
        options |= {"page_table": table, "seqused_k": call.lens_k}
        room = table.shape[1] * page_size
    else:
        options, room = arguments(call, call.q, call.k, call.v), shape.len_k
        options |= {"cu_seqlens_k": call.starts_k, "max_seqlen_k": room}
    options |= {"cu_seqlens_q": call.starts_q, "max_seqlen_q": shape.len_q}
    options["window_size_left"] = window(call)[0]
    if planned:
        options["scheduler_metadata"] = fa3.get_scheduler_metadata(
            shape.batch,
            shape.len_q,
            room,
            shape.heads_q,
            shape.heads_kv,
            options["q"].shape[-1],
            call.lens_k,
            qkv_dtype=options["q"].dtype,
            headdim_v=shape.head_dim_v,
            cu_seqlens_q=call.starts_q,
            page_size=page_size,
            causal=shape.causal,
            window_size=window(call),
            has_softcap=bool(shape.variation.softcap),
            num_splits=0,
        )
    # No public function takes both packed keys and a plan.
    return lambda: fa3._flash_attn_forward(**options)[0]
