"""Runs calls on real tensors, with PyTorch's streams, memory and thread count."""

import functools
import os
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native

MOST_PLANS = 1024

# A device, and for the CPU the threads and the process that they are in.
_Place = tuple[torch.device, int, int]

_latest = threading.local()
# Each GPU's counts for `dropped_tokens`. Outgrown ones stay, since a graph may still add to them.
_dropped: defaultdict[torch.device, list[Tensor]] = defaultdict(list)

# The private function saves making a Stream object at each call.
_gpu_stream = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)


def last_kernel() -> str | None:
    """The kernel of this thread's latest call. The names may change between releases."""
    return getattr(_latest, "kernel", None)


def _place_and_stream(q: Tensor) -> tuple[_Place, int]:
    device = q.device
    if q.is_cuda:
        return (device, 0, 0), _gpu_stream(device.index)
    return (device, torch.get_num_threads(), os.getpid()), 0


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{'hip' if torch.version.hip else 'cuda'}:{device.index}"
    if device.type != "cpu":
        raise NotImplementedError(f"q is on {device}, but waveattn runs on cpu and cuda devices")
    return "cpu"


# Devices stay open, since a captured graph needs its kernels after its plan has left the cache.
@functools.cache
def _open(place: _Place) -> _native.Device:
    return _native.Device(device_name(place[0]), place[1])


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _located(tensor: Tensor) -> tuple[int, tuple[str, Sequence[int], Sequence[int]]]:
    return tensor.data_ptr(), (_type_name(tensor.dtype), tensor.shape, tensor.stride())


def _swapped(axes: Sequence[int]) -> tuple[int, ...]:
    """Exchanges heads and length, which come just before the head size."""
    return (*axes[:-3], *axes[-3:-1][::-1], axes[-1]) if len(axes) > 2 else tuple(axes)


def out_strides(
    shape: Sequence[int], q_strides: Sequence[int], heads_first: bool
) -> tuple[int, ...]:
    """Row-major, but a heads-first `out` lies length-first if `q` does, as PyTorch's would."""
    if heads_first and len(shape) > 2 and q_strides[-3] < q_strides[-2]:
        return _swapped(out_strides(_swapped(shape), q_strides, False))
    strides = [1]
    for extent in shape[:0:-1]:
        strides.insert(0, strides[0] * torch.sym_max(extent, 1))
    return tuple(strides)


class _Prepared(NamedTuple):
    plan: _native.Plan
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # The same strides, in the library's order of axes.
    planned_strides: tuple[int, ...]
    workspace_bytes: int


@functools.lru_cache(maxsize=MOST_PLANS)
def _prepare(
    place: _Place,
    tensors: tuple[tuple[str, torch.device, torch.dtype, Sequence[int], Sequence[int]], ...],
    options: tuple[tuple[str, object], ...],
    heads_first: bool,
) -> _Prepared:
    order = _swapped if heads_first else tuple
    layouts = []
    for name, device, dtype, shape, strides in tensors:
        if device != place[0]:
            raise ValueError(f"{name} is on {device}, but q is on {place[0]}")
        if name in ("q", "k", "v"):
            shape, strides = order(shape), order(strides)
        layouts.append((name, (_type_name(dtype), shape, strides)))
    try:
        plan = _native.Plan(_open(place), layouts, options)
    except ValueError as error:
        if heads_first and "has shape" in str(error):
            raise ValueError(f"{error} (q, k and v are shown with length before heads)") from None
        raise
    shape = order(plan.out_shape)
    strides = out_strides(shape, tensors[0][4], heads_first)
    return _Prepared(plan, shape, strides, order(strides), plan.workspace_bytes)


def launch(
    tensors: Mapping[str, Tensor], options: Mapping[str, Any], heads_first: bool, wants_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """`tensors` begins with q, k and v."""
    q = tensors["q"]
    place, stream = _place_and_stream(q)
    layouts, addresses = [], []
    for name, tensor in tensors.items():
        layouts.append((name, tensor.device, tensor.dtype, tensor.shape, tensor.stride()))
        addresses.append(tensor.data_ptr())
    plan, shape, strides, planned_strides, workspace_bytes = _prepare(
        place, tuple(layouts), tuple(options.items()), heads_first
    )
    out = q.new_empty_strided(shape, strides)
    lse = q.new_empty(plan.lse_shape, dtype=torch.float32) if wants_lse else None
    workspace = q.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    _latest.kernel = plan.launch(
        stream,
        addresses,
        out.data_ptr(),
        planned_strides,
        0 if lse is None else lse.data_ptr(),
        0 if workspace is None else workspace.data_ptr(),
    )
    return out, lse


def merge(*parts: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Combines the `(out, lse)` of the same queries over separate keys, all on one device."""
    out, lse = map(torch.empty_like, parts[0])
    place, stream = _place_and_stream(out)
    given = [(_located(part[0]), _located(part[1])) for part in parts]
    _open(place).merge(stream, given, (_located(out), _located(lse)))
    return out, lse


def launch_append(tensors: Mapping[str, Tensor], options: Mapping[str, Any]) -> None:
    k = tensors["k"]
    place, stream = _place_and_stream(k)
    located = {}
    for name, tensor in tensors.items():
        if tensor.device != place[0]:
            raise ValueError(f"{name} is on {tensor.device}, but k is on {place[0]}")
        located[name] = _located(tensor)
    if k.is_cuda and "overflow" not in tensors:
        offsets = tensors.get("cu_seqlens")
        dense_batch = k.shape[0] if k.dim() == 4 else 1
        batch = dense_batch if offsets is None else max(offsets.numel() - 1, 0)
        counters = _dropped[place[0]]
        if not counters or counters[-1].numel() < batch:
            counters.append(k.new_zeros(max(2 * batch, 4096), dtype=torch.int32))
        located["overflow"] = counters[-1].data_ptr(), ("int32", (batch,), (1,))
    _open(place).append(stream, located, list(options.items()))


def dropped_tokens() -> int:
    """How many tokens this process has appended on a GPU, with no `overflow` of their own, that had
    no place in their cache. It waits for the GPUs. On the CPU such an append raises instead."""
    for device in _dropped:
        torch.cuda.synchronize(device)
    return sum(int(counter.sum()) for counters in _dropped.values() for counter in counters)
