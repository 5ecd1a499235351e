"""The back ends of PyTorch's scaled_dot_product_attention."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch.nn.attention import SDPBackend, bias, sdpa_kernel

from .call import Call
from .timing import Contest, Run

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
# The math back end holds every score in f32, several times over.
MOST_MATH_SCORES = 1 << 28


def enter(backend: str, contest: Contest, call: Call) -> None:
    shape, variation = call.shape, call.shape.variation
    scores = shape.batch * shape.heads_q * shape.len_q * shape.len_k
    if variation.softcap or (backend == "math" and scores > MOST_MATH_SCORES):
        return
    forms = ["+mask"] if shape.needs_mask() or shape.has_bias() else [""]
    if variation.mask or variation.alibi or variation.lengths:
        if shape.causal and shape.len_q == shape.len_k and not variation.lengths:
            forms.append("+causal-mask")
        if variation.mask == "padding" and not shape.causal and shape.len_q > 1:
            forms.append("+whole-mask")
    elif shape.needs_mask() and shape.window_left is None and backend in ("flash", "efficient"):
        forms.insert(0, "+lower-right")
    only = functools.partial(sdpa_kernel, BACKENDS[backend])
    for form in forms:
        prepare = functools.partial(set_up, call, form, backend == "efficient")
        contest.enter(call, call.name(backend + form), prepare, only)


def additive_mask(call: Call) -> Any:
    """In Q's type, as a boolean one would be converted in each run, and no larger than need be."""
    shape = call.shape
    sizes = (shape.batch, shape.heads_q, shape.len_q, shape.len_k)
    b, h, i, j = (
        torch.arange(size, device=call.device).view([-1 if n == axis else 1 for n in range(4)])
        for axis, size in enumerate(sizes)
    )
    terms = call.modify(call.q.new_zeros(()), b, h, i, j).to(call.q.dtype)
    return torch.where(call.keeps(b, h, i, j), terms, -math.inf)


def set_up(call: Call, form: str, repeat_heads: bool) -> Run:
    shape, (q, k, v) = call.shape, call.padded
    options: dict[str, Any] = {"is_causal": shape.causal and shape.len_q > 1}
    if form == "+lower-right":
        options = {"attn_mask": bias.causal_lower_right(shape.len_q, shape.len_k)}
    elif form == "+whole-mask":
        options = {"attn_mask": additive_mask(call).expand(-1, -1, shape.len_q, -1).contiguous()}
    elif form:
        options = {"attn_mask": additive_mask(call), "is_causal": form == "+causal-mask"}
    # The memory-efficient back end has no grouped heads. The copy is not timed.
    if repeat_heads and call.group > 1:
        k, v = (tensor.repeat_interleave(call.group, dim=1) for tensor in (k, v))
    options["enable_gqa"] = k.shape[1] != shape.heads_q
    return functools.partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, **options)
