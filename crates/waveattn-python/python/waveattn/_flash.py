"""FlashAttention 2's functions. An empty row's lse is minus infinity here, and not plus."""

from typing import Any

import torch
from torch import Tensor

from ._append import append
from ._attention import attend, check_tensor, refuse_dropout
from ._operator import BLOCK_BYTES

_INDICES = (torch.int32, torch.int64)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, length, heads, head size]`. It is always deterministic.

    `return_attn_probs` gives `(out, lse, empty tensor)`, as FlashAttention does without dropout.
    """
    refuse_dropout("dropout_p", dropout_p)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    out, lse = attend(q, k, v, options, False, return_attn_probs)
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on packed sequences, `[total, heads, head size]`. The maxima are not needed."""
    refuse_dropout("dropout_p", dropout_p)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    check_tensor("cu_seqlens_q", cu_seqlens_q)
    check_tensor("cu_seqlens_k", cu_seqlens_k)
    if block_table is None:
        options.update(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    else:
        lengths = cu_seqlens_k.diff()
        options.update(cu_seqlens_q=cu_seqlens_q, kv_lens=lengths, block_table=block_table)
    out, lse = attend(q, k, v, options, False, return_attn_probs)
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the cache at `cache_seqlens`, and attends to what it then holds.

    A cache may also be `float8_e4m3fn`, or ggml's q8_0 or q4_0 blocks as `uint8`. On a GPU, a token
    that has no place in it is dropped, and counted in `dropped_tokens`.
    """
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    batch = _expect("q", q, [None] * 4, q).shape[0]
    _expect("k_cache", k_cache, [None] * 4, q)
    _expect("v_cache", v_cache, [*k_cache.shape[:3], None], q)
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise ValueError("block_table cannot be combined with cache_batch_idx or cache_leftpad")
    if cache_seqlens is None and k is not None:
        raise ValueError("k is given, but cache_seqlens does not say where to write it")
    if k is None and (v is not None or rotary_cos is not None or rotary_sin is not None):
        raise ValueError("v, rotary_cos and rotary_sin are for new keys, but k is None")
    if k is not None:
        k = _expect("k", k, [batch, None, k_cache.shape[2], q.shape[3]], q)
        v = _expect("v", v, [*k.shape[:3], None], q)

    # A cache's rows are pages as long as the cache, and each sequence has one.
    table = block_table
    if table is not None:
        _expect("block_table", table, [batch, None], q, _INDICES)
    elif cache_batch_idx is not None:
        table = _expect("cache_batch_idx", cache_batch_idx, [batch], q, _INDICES)[:, None]
    else:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
        _expect("k_cache", k_cache, [batch, None, None, None], q)
    room = k_cache.shape[1] * (1 if table is None else table.shape[1])
    lengths = room if cache_seqlens is None and table is not None else cache_seqlens
    if isinstance(lengths, int):
        _check_range("cache_seqlens", lengths, room - (0 if k is None else k.shape[1]))
        lengths = q.new_full((batch,), lengths, dtype=torch.int32)
    if lengths is not None:
        _expect("cache_seqlens", lengths, [batch], q, _INDICES)

    types = {
        "k_type": _block_type("k_cache", k_cache, q.shape[-1]),
        "v_type": _block_type("v_cache", v_cache, (q if v is None else v).shape[-1]),
    }
    if k is not None and v is not None and lengths is not None:
        _check_range("cache_seqlens", lengths, room - k.shape[1])
        places: dict[str, Any] = {"cache_lens": lengths, "block_table": table, **types}
        if rotary_cos is not None or rotary_sin is not None:
            places.update(rotary_cos=rotary_cos, rotary_sin=rotary_sin, q=q)
            q = places["q_out"] = q.new_empty(q.shape)
            # With no mask, FlashAttention turns every query as if it were the first.
            if not causal and max(window_size) < 0:
                places["q_positions"] = lengths[:, None].expand(q.shape[:2])
        lengths = q.new_empty(batch, dtype=torch.int32)
        append(
            k, v, k_cache, v_cache, new_lens=lengths, interleaved=bool(rotary_interleaved), **places
        )

    if cache_leftpad is not None:
        options["kv_starts"] = _expect("cache_leftpad", cache_leftpad, [batch], q, _INDICES)
    options.update(kv_lens=lengths, block_table=table, splits=num_splits or None, **types)
    out, lse = attend(q, k_cache, v_cache, options, False, return_softmax_lse)
    return (out, lse) if return_softmax_lse else out


def _options(
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    if len(window_size) != 2:
        raise ValueError(f"window_size is {window_size}, but must be (left, right)")
    return {
        "scale": scale,
        "causal": bool(causal),
        "window_left": window_size[0] if window_size[0] >= 0 else None,
        "window_right": window_size[1] if window_size[1] >= 0 else None,
        "softcap": softcap or None,
        "alibi_slopes": alibi_slopes,
    }


def _block_type(name: str, cache: Tensor, head_dim: int) -> str | None:
    """FlashAttention has no argument for it, but a row's bytes tell the types apart."""
    if cache.dtype is not torch.uint8:
        return None
    for block_type, block_bytes in BLOCK_BYTES.items():
        if cache.shape[-1] * 32 == head_dim * block_bytes:
            return block_type
    raise ValueError(
        f"{name} is uint8 and {cache.shape[-1]} wide, but that is neither q8_0 nor q4_0 for heads "
        f"of {head_dim}"
    )


def _expect(
    name: str, tensor: Any, shape: list[Any], q: Tensor, dtypes: tuple[torch.dtype, ...] = ()
) -> Tensor:
    """Checks a tensor before the cache is written, under its name here. None is any extent."""
    check_tensor(name, tensor)
    pairs = zip(tensor.shape, shape, strict=False)
    if tensor.dim() != len(shape) or any(n is not None and own != n for own, n in pairs):
        wanted = str(shape).replace("None", "any")
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {wanted}")
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}, but q is on {q.device}")
    if dtypes and tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
    return tensor


def _check_range(name: str, values: int | Tensor, most: int) -> None:
    """Checks what can be read without waiting for a GPU, or breaking a graph."""
    if isinstance(values, Tensor) and (values.is_cuda or torch.compiler.is_compiling()):
        return
    for value in values.flatten().tolist() if isinstance(values, Tensor) else [values]:
        if not 0 <= value <= most:
            raise ValueError(f"{name} is {value}, but must be from 0 to {most}")
