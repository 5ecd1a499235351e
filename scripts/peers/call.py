"""One workload's tensors in each form that a peer takes, and the check of a result."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import torch

from .workloads import BLOCK, DOCUMENTS, SPARSITY, Shape, div_ceil

# Padding may not make a tensor this large: it would fill the memory, or outgrow a 32-bit index.
MOST_PADDED_ELEMENTS = 1 << 31
FP8 = torch.float8_e4m3fn


class Call:
    """`q`, `k` and `v` are packed, as [tokens, heads, head size]. The other forms are copies."""

    def __init__(self, shape: Shape, layout: str, dtype: Any, device: Any) -> None:
        self.shape, self.layout, self.device = shape, layout, device
        self.group = shape.heads_q // shape.heads_kv
        lengths = list(zip(*map(shape.lengths, range(shape.batch)), strict=True))
        integers = functools.partial(torch.tensor, dtype=torch.int32, device=device)
        self.lens_q, self.lens_k = map(integers, lengths)
        self.starts_q, self.starts_k = (integers([0, *itertools.accumulate(n)]) for n in lengths)

        def random(*sizes: int) -> Any:
            """In an fp8 workload, numbers that fp8 holds. The peer narrows its own copies."""
            values = torch.randn(sizes, dtype=dtype, device=device)
            return values.to(FP8).to(dtype) if shape.is_fp8() else values

        queries, keys = map(sum, lengths)
        self.q = random(queries, shape.heads_q, shape.head_dim)
        self.k = random(keys, shape.heads_kv, shape.head_dim)
        self.v = self.k[..., : shape.head_dim_v]
        if not shape.v_in_k:
            self.v = random(keys, shape.heads_kv, shape.head_dim_v)
        heads = torch.arange(1, shape.heads_q + 1, device=device)
        self.slopes = torch.exp2(-8 * heads / (shape.heads_q + 1))
        if shape.variation.mask == "bias":
            self.bias = random(shape.heads_q, shape.len_q, shape.len_k)

    def within(self, lengths: Any, room: int) -> Any:
        """Which of [batch, room] places are in use."""
        return torch.arange(room, device=self.device) < lengths[:, None]

    def store(self, tokens: Any, count: int, room: int, places: tuple[Any, Any]) -> Any:
        """Puts packed tokens in a [count, heads, room, head size] view of this call's layout."""
        _, heads, size = tokens.shape
        if self.layout == "bhsd":
            stored = tokens.new_zeros(count, heads, room, size)
        else:
            stored = tokens.new_zeros(count, room, heads, size).transpose(1, 2)
        stored.transpose(1, 2)[places] = tokens
        return stored

    def store_keys(self, count: int, room: int, places: tuple[Any, Any]) -> tuple[Any, Any]:
        k = self.store(self.k, count, room, places)
        if self.shape.v_in_k:
            return k, k[..., : self.shape.head_dim_v]
        return k, self.store(self.v, count, room, places)

    @functools.cached_property
    def padded_q(self) -> Any:
        queries = self.within(self.lens_q, self.shape.len_q).nonzero(as_tuple=True)
        return self.store(self.q, self.shape.batch, self.shape.len_q, queries)

    @functools.cached_property
    def padded(self) -> tuple[Any, Any, Any]:
        """Q, K and V as [batch, heads, length, head size]."""
        shape = self.shape
        elements = shape.batch * shape.heads_kv * shape.len_k * shape.head_dim
        if shape.variation.lengths and elements >= MOST_PADDED_ELEMENTS:
            raise MemoryError(f"K would be padded to {elements} elements")
        keys = self.within(self.lens_k, shape.len_k).nonzero(as_tuple=True)
        return self.padded_q, *self.store_keys(shape.batch, shape.len_k, keys)

    def paged(self, size: int) -> tuple[Any, Any, Any, Any]:
        """K and V as shuffled [pages, heads, size, head size], their table, and its used slots."""
        used = self.within((self.lens_k + size - 1) // size, div_ceil(self.shape.len_k, size))
        pages = int(used.sum())
        table = torch.zeros_like(used, dtype=torch.int32)
        table[used] = torch.randperm(pages, device=self.device).int()
        b, j = self.within(self.lens_k, self.shape.len_k).nonzero(as_tuple=True)
        return *self.store_keys(pages, size, (table[b, j // size].long(), j % size)), table, used

    def name(self, variant: str) -> str:
        """The name of a variant that has no pages."""
        return f"{variant}+unpaged" if self.shape.page_size else variant

    # The next four take tensors of indices. Each result varies along as few of them as it can.

    def behind(self, b: Any, i: Any, j: Any) -> Any:
        if self.shape.variation.lengths:
            return i + (self.lens_k[b] - self.lens_q[b]) - j
        return i + (self.shape.len_k - self.shape.len_q) - j

    def mask_keeps(self, b: Any, i: Any, j: Any) -> Any:
        shape = self.shape
        match shape.variation.mask:
            case "padding":
                return j < shape.unpadded(b)
            case "documents":
                return j // div_ceil(shape.len_k, DOCUMENTS) == i * DOCUMENTS // shape.len_q
            case "blocks":
                return j // BLOCK % SPARSITY == i // BLOCK % SPARSITY
        return j >= 0

    def keeps(self, b: Any, _h: Any, i: Any, j: Any) -> Any:
        shape, keep = self.shape, self.mask_keeps(b, i, j)
        if shape.variation.lengths:
            keep = keep & (j < self.lens_k[b]) & (i < self.lens_q[b])
        if shape.causal:
            keep = keep & (self.behind(b, i, j) >= 0)
        if shape.window_left is not None:
            keep = keep & (self.behind(b, i, j) <= shape.window_left)
        return keep

    def modify(self, score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        variation = self.shape.variation
        if variation.softcap:
            score = variation.softcap * torch.tanh(score * (1 / variation.softcap))
        if variation.alibi:
            behind = self.behind(b, i, j)
            score = score - self.slopes[h] * (behind if self.shape.causal else behind.abs())
        if variation.mask == "bias":
            score = score + self.bias[h, i, j]
        return score

    def exact(self, b: int, h: int, i: int, keys: list[int]) -> Any:
        """One row in float64. It shares no code with `keeps` and `modify`, which it checks."""
        variation, j = self.shape.variation, torch.tensor(keys, device=self.device)
        k, v = (t[self.starts_k[b] + j, h // self.group].double() for t in (self.k, self.v))
        scores = k @ self.q[self.starts_q[b] + i, h].double() / math.sqrt(self.shape.head_dim)
        if variation.softcap:
            scores = variation.softcap * torch.tanh(scores / variation.softcap)
        if variation.alibi:
            scores -= self.slopes[h] * (self.shape.position(b, i) - j).abs()
        if variation.mask == "bias":
            scores += self.bias[h, i, j]
        return torch.softmax(scores, dim=0) @ v

    @functools.cached_property
    def exact_rows(self) -> dict[tuple[int, int, int], Any]:
        shape, rows = self.shape, {}
        for b, h in itertools.product({0, shape.batch - 1}, {0, shape.heads_q - 1}):
            len_q = shape.lengths(b)[0]
            for i in {0, len_q // 2, len_q - 1}:
                if keys := [j for run in shape.visible(b, i) for j in run]:
                    rows[b, h, i] = self.exact(b, h, i, keys)
        return rows

    def check(self, out: Any) -> None:
        """Takes a packed or padded result. It is loose: it is for a wrong mask, not rounding."""
        # In fp8 a peer rounds the weights to three bits.
        share = 0.1 if self.shape.is_fp8() else 0.03
        for (b, h, i), exact in self.exact_rows.items():
            row = out[self.starts_q[b] + i, h] if out.dim() == 3 else out[b, h, i]
            if not (row.double() - exact).norm() <= share * exact.norm() + 1e-4:
                raise ValueError(f"wrong result for query {i} of head {h} of sequence {b}")
