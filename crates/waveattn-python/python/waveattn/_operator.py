"""`torch.ops.waveattn`, the form in which compilers and tracers see a call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._launch import launch, launch_append, out_strides

# Each argument's kind, in the order of the operator's schema.
KINDS = {"q": "values", "k": "values", "v": "values", **dict(_native.ARGUMENTS)}
APPEND_KINDS = {
    **dict.fromkeys(("k", "v"), "values"),
    **dict.fromkeys(("k_cache", "v_cache"), "written"),
    **dict(_native.APPEND_ARGUMENTS),
}
TENSOR_KINDS = ("values", "indices", "written")
# The bytes in which each of ggml's types holds 32 values.
BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}


def _schema(kinds: Mapping[str, str], required: int) -> list[str]:
    parameters = []
    for number, (name, kind) in enumerate(kinds.items()):
        plain = "Tensor" if kind in TENSOR_KINDS else kind
        typed = f"Tensor(a{number}!)" if kind == "written" else plain
        parameters.append(f"{typed} {name}" if number < required else f"{typed}? {name}=None")
    return parameters


def _by_name(
    kinds: Mapping[str, str], values: Sequence[Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors: dict[str, Any] = {}
    options: dict[str, Any] = {}
    for (name, kind), value in zip(kinds.items(), values, strict=False):
        if value is not None:
            # Plans are cached by their options, which a list cannot be one of.
            hashable = tuple(value) if isinstance(value, list) else value
            (tensors if kind in TENSOR_KINDS else options)[name] = hashable
    return tensors, options


def _run(
    q: Tensor, k: Tensor, v: Tensor, heads_first: bool, wants_lse: bool, *optional: Any
) -> tuple[Tensor, Tensor]:
    out, lse = launch(*_by_name(KINDS, (q, k, v, *optional)), heads_first, wants_lse)
    return out, q.new_empty(0, dtype=torch.float32) if lse is None else lse


def _describe(
    q: Tensor, k: Tensor, v: Tensor, heads_first: bool, wants_lse: bool, *optional: Any
) -> tuple[Tensor, Tensor]:
    block = BLOCK_BYTES.get(_by_name(KINDS, (q, k, v, *optional))[1].get("v_type", ""))
    shape, rows = (*q.shape[:-1], v.shape[-1] // block * 32 if block else v.shape[-1]), q.shape[:-1]
    lse_shape = rows if heads_first else (*rows[:-2], *rows[-2:][::-1])
    return (
        q.new_empty_strided(shape, out_strides(shape, q.stride(), heads_first)),
        q.new_empty(lse_shape if wants_lse else 0, dtype=torch.float32),
    )


_library = torch.library.Library("waveattn", "DEF")


def _define(name: str, parameters: list[str], results: str, run: Any, describe: Any) -> Any:
    tags = (torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag)
    _library.define(f"{name}({', '.join(parameters)}) -> ({results})", tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"waveattn::{name}", describe, lib=_library)
    return getattr(torch.ops.waveattn, name).default


_parameters = _schema(KINDS, 3)
_parameters[3:3] = ["bool heads_first", "bool wants_lse"]
operator = _define("attention", _parameters, "Tensor, Tensor", _run, _describe)
append_operator = _define(
    "append",
    _schema(APPEND_KINDS, 4),
    "",
    lambda *values: launch_append(*_by_name(APPEND_KINDS, values)),
    lambda *values: None,
)
