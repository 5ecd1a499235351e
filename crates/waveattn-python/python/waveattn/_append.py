"""Writes new tokens to the caller's cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

from torch import Tensor

from ._attention import sort_arguments
from ._launch import launch_append
from ._operator import APPEND_KINDS, append_operator

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Options(TypedDict, total=False):
    """The optional tensors and the options. docs/serving.md defines them. None leaves one out."""

    cache_lens: Tensor | None
    cu_seqlens: Tensor | None
    counts: Tensor | None
    block_table: Tensor | None
    slots: Tensor | None
    positions: Tensor | None
    q_positions: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    q: Tensor | None
    q_out: Tensor | None
    new_lens: Tensor | None
    advance: Tensor | None
    overflow: Tensor | None
    interleaved: bool | None
    k_type: str | None
    v_type: str | None


def append(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, **options: Unpack[Options]
) -> None:
    """Turns, quantises and writes new keys and values, in one launch.

    `k` and `v` are `[batch, tokens, heads, head size]`, or `[total, heads, head size]` with
    `cu_seqlens`. The caches are `[batch or pages, tokens, heads, head size]`, and typed as for
    `attention`. `q_out`, `new_lens`, `advance` and `overflow` are written too.
    """
    required = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache}
    tensors, plain_options, is_plain = sort_arguments(APPEND_KINDS, required, options)
    if is_plain:
        launch_append(tensors, plain_options)
    else:
        append_operator(**tensors, **plain_options)
