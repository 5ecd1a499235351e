"""`attention`, and the one path that every other function takes."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._launch import launch
from ._operator import KINDS, TENSOR_KINDS, operator

if TYPE_CHECKING:
    from typing_extensions import Unpack

_PLAIN = (Tensor, torch.nn.Parameter)
# TorchScript is being removed.
_is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)


class Options(TypedDict, total=False):
    """The optional tensors and the options. docs/meaning.md defines them. None leaves one out."""

    q_lens: Tensor | None
    kv_lens: Tensor | None
    kv_starts: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    block_table: Tensor | None
    mask: Tensor | None
    block_mask: Tensor | None
    tail_mask: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    causal: bool | None
    query_offset: int | None
    window_left: int | None
    window_right: int | None
    chunk: int | None
    mask_block: tuple[int, int] | None
    batch_invariant: bool | None
    scale: float | None
    softcap: float | None
    splits: int | None
    schedule: str | None
    kernel: str | None
    k_type: str | None
    v_type: str | None


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: Literal["bshd", "bhsd"] = ...,
    return_lse: Literal[False] = ...,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: Literal["bshd", "bhsd"] = ...,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: Literal["bshd", "bhsd"] = "bshd",
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention with every feature of the library, under the library's names.

    `q`, `k`, `v` and the result are `[batch, length, heads, head size]` with any strides, or have
    heads before length with `layout="bhsd"`. `causal` puts the last query on the last key, unless
    `query_offset` is given. `return_lse` adds the logarithm of each softmax denominator:
    float32 `[batch, heads, length]`, or `[heads, total]` for packed queries.

    `k` and `v` may be `float8_e4m3fn`, or `uint8` with `k_type` and `v_type` "q8_0" or "q4_0".
    """
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f"layout is {layout!r}, but must be 'bshd' or 'bhsd'")
    out, lse = attend(q, k, v, options, layout == "bhsd", return_lse)
    return (out, lse) if return_lse else out


def refuse_dropout(name: str, probability: float) -> None:
    if probability != 0:
        # While it is compiled it may be a symbol, which cannot be put in a text.
        value = "not 0" if torch.compiler.is_compiling() else probability
        raise NotImplementedError(f"{name} is {value}, but waveattn has no dropout")


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a tensor")
    if value.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            f"{name} requires gradients, but waveattn has no backward pass: "
            "run under torch.no_grad() or torch.inference_mode()"
        )
    if value.is_nested or value.layout is not torch.strided:
        raise NotImplementedError(f"{name} is nested or sparse, but waveattn needs it dense")


def sort_arguments(
    kinds: Mapping[str, str], required: Mapping[str, Any], optional: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any], bool]:
    """Returns the tensors, the options, and whether the call can bypass PyTorch's dispatcher."""
    options: dict[str, Any] = {}
    tensors, is_plain = {}, not _is_traced()
    for name, value in (*required.items(), *optional.items()):
        kind = kinds.get(name)
        if kind is None:
            raise TypeError(f"there is no option named {name}, only {', '.join(kinds)}")
        if value is None and name in optional:
            continue
        if kind in TENSOR_KINDS:
            check_tensor(name, value)
            if kind == "indices" and value.dtype is torch.int64:
                # Clamped first, so that a wild index cannot wrap round to a valid one.
                value = value.clamp(-(2**31), 2**31 - 1).int()
            tensors[name] = value
            is_plain = is_plain and type(value) in _PLAIN and not value.is_neg()
        elif isinstance(value, (int, float, str, Real, torch.SymInt)):
            options[name] = value
        elif kind == "SymInt[]" and isinstance(value, (tuple, list)):
            options[name] = tuple(value)
        else:
            raise TypeError(f"{name} is a {type(value).__name__}, but must be a plain value")
    if forward_ad._current_level >= 0:
        raise NotImplementedError("waveattn has no forward-mode derivative")
    return tensors, options, is_plain


def attend(
    q: Tensor, k: Tensor, v: Tensor, optional: Mapping[str, Any], heads_first: bool, wants_lse: bool
) -> tuple[Tensor, Any]:
    """Returns `out`, and `lse` if it is wanted."""
    tensors, options, is_plain = sort_arguments(KINDS, {"q": q, "k": k, "v": v}, optional)
    device_type = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        tensors = {name: _autocast(name, tensor, dtype) for name, tensor in tensors.items()}
    # The dispatcher would take longer than a small call does.
    if is_plain:
        return launch(tensors, options, heads_first, wants_lse)
    return operator(heads_first=heads_first, wants_lse=wants_lse, **tensors, **options)


def _is_traced() -> bool:
    """Whether something is recording or transforming PyTorch's operators, and must see ours."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or _is_jit_tracing()
    )


def _autocast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Q, K and V are cast as for PyTorch's own attention. The others need lose no precision."""
    if tensor.dtype is dtype or tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return tensor
    return tensor.to(dtype if name in ("q", "k", "v") else torch.float32)
