"""The workloads of `waveattn bench`, as src/bin/waveattn/bench/workload defines and counts them."""

from __future__ import annotations

import csv
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

DOCUMENTS = 8
# A block mask keeps one in so many squares of this side.
SPARSITY, BLOCK = 8, 128
# In a skewed batch the first sequence is this many times as long as the others.
SKEW = 64
# The bytes of 32 values, by the name of a type of K or V.
RUN_BYTES = {"f16": 64, "bf16": 64, "f32": 128, "fp8": 32, "q8_0": 34, "q4_0": 18}


def div_ceil(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Variation:
    softcap: int | None = None
    alibi: bool = False
    mask: str | None = None
    lengths: str | None = None
    # The peers run as they would without it.
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        if self.mask not in (None, "padding", "bias", "documents", "blocks"):
            raise ValueError(f"there is no mask named {self.mask}")
        if self.lengths not in (None, "spread", "skewed", "chunk"):
            raise ValueError(f"there are no lengths named {self.lengths}")


@dataclass(frozen=True)
class Shape:
    """The fields are those of a result's "shape"."""

    batch: int
    heads_q: int
    heads_kv: int
    len_q: int
    len_k: int
    head_dim: int
    head_dim_v: int
    causal: bool
    window_left: int | None
    page_size: int | None
    packed: bool
    v_in_k: bool = False
    k_type: str | None = None
    v_type: str | None = None
    variation: Variation = Variation()

    def __post_init__(self) -> None:
        for stored in (self.k_type, self.v_type):
            if stored and stored not in RUN_BYTES:
                raise ValueError(f"there is no type named {stored}")

    def is_fp8(self) -> bool:
        return self.k_type == self.v_type == "fp8"

    def has_peer(self, dtype: str) -> bool:
        """No peer reads blocks, or K and V of two types."""
        return self.is_fp8() or {self.k_type, self.v_type} <= {None, dtype}

    def lengths(self, b: int) -> tuple[int, int]:
        """The queries and keys of sequence `b`."""
        match self.variation.lengths:
            case "spread":
                return self.len_q, div_ceil(self.len_k * (b + 1), self.batch)
            case "skewed" if b > 0:
                return self.len_q, div_ceil(self.len_k, SKEW)
            case "chunk" if b > 0:
                return 1, self.len_k
        return self.len_q, self.len_k

    def position(self, b: int, i: int) -> int:
        len_q, len_k = self.lengths(b)
        return i + len_k - len_q

    def band(self, b: int, i: int) -> range:
        position = self.position(b, i)
        first = 0 if self.window_left is None else max(0, position - self.window_left)
        return range(first, max(0, position + 1) if self.causal else self.lengths(b)[1])

    def unpadded(self, b: Any) -> Any:
        """How many keys a padding mask keeps. `b` may be a tensor."""
        return self.len_k - self.len_k * (b + 1) // (4 * self.batch)

    def visible(self, b: int, i: int) -> list[range]:
        """The runs of keys that query `i` of sequence `b` sees."""
        first, length, step = 0, self.len_k, self.len_k
        match self.variation.mask:
            case "padding":
                length = self.unpadded(b)
            case "documents":
                length = div_ceil(self.len_k, DOCUMENTS)
                first = i * DOCUMENTS // self.len_q * length
            case "blocks":
                first, length, step = i // BLOCK % SPARSITY * BLOCK, BLOCK, SPARSITY * BLOCK
        band, starts = self.band(b, i), range(first, self.len_k, step)
        return [range(max(j, band.start), min(j + length, band.stop)) for j in starts]

    def needs_mask(self) -> bool:
        """Whether neither no mask nor is_causal, which aligns the first tokens, will do."""
        if self.variation.lengths or self.variation.mask not in (None, "bias"):
            return True
        if self.band(0, self.len_q - 1).start > 0:
            return True
        return self.causal and self.len_q not in (1, self.len_k)

    def has_bias(self) -> bool:
        return self.variation.alibi or self.variation.mask == "bias"

    def over_batch(self, count: Callable[[int], int]) -> float:
        """The sum over the sequences, of which many are sampled."""
        if self.batch == 1 or self.variation == Variation():
            return count(0) * self.batch
        others = min(self.batch - 1, 256)
        sample = sum(count(1 + n * (self.batch - 1) // others) for n in range(others))
        return count(0) + sample * (self.batch - 1) / others

    def flops(self) -> float:
        def pairs(b: int) -> int:
            return sum(len(run) for i in range(self.lengths(b)[0]) for run in self.visible(b, i))

        return 2 * self.over_batch(pairs) * self.heads_q * (self.head_dim + self.head_dim_v)

    def bytes(self, itemsize: int) -> float:
        def row(stored: str | None, size: int) -> int:
            return size * RUN_BYTES[stored] // 32 if stored else size * itemsize

        query = row(None, self.head_dim + self.head_dim_v)
        key = row(self.k_type, self.head_dim)
        key += 0 if self.v_in_k else row(self.v_type, self.head_dim_v)

        def rows(b: int) -> int:
            len_q, len_k = self.lengths(b)
            keys = len_k - self.band(b, 0).start
            return self.heads_q * len_q * query + self.heads_kv * keys * key

        mask = {
            None: 0,
            "padding": self.batch * self.len_k,
            "bias": self.heads_q * self.len_q * self.len_k * itemsize,
            "documents": self.len_q * self.len_k,
            "blocks": div_ceil(self.len_q, BLOCK) * div_ceil(self.len_k, BLOCK),
        }
        return self.over_batch(rows) + mask[self.variation.mask]


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    shape: Shape

    def to_json(self) -> dict[str, Any]:
        record = asdict(self)
        if self.shape.variation == Variation():
            del record["shape"]["variation"]
        for name in ("k_type", "v_type"):
            if not record["shape"][name]:
                del record["shape"][name]
        return record


def from_json(record: dict[str, Any]) -> Workload:
    variation = Variation(**record["shape"].pop("variation", {}))
    return Workload(record["name"], record["group"], Shape(**record["shape"], variation=variation))


def from_csv(row: dict[str, str]) -> Workload:
    def word(column: str) -> str | None:
        text = (row.get(column) or "").strip().lower()
        return None if text in ("", "none") else text

    def optional(column: str) -> int | None:
        number = int(word(column) or -1)
        return None if number < 0 else number

    def flag(text: str | None) -> bool:
        return {"1": True, "true": True, "0": False, "false": False, None: False}[text]

    sizes = ("batch", "heads_q", "heads_kv", "len_q", "len_k", "head_dim")
    shape = Shape(
        **{column: int(row[column]) for column in sizes},
        head_dim_v=optional("head_dim_v") or int(row["head_dim"]),
        causal=flag(row["causal"].strip().lower()),
        window_left=optional("window_left"),
        page_size=optional("page_size") or None,
        packed=flag(word("packed")),
        v_in_k=flag(word("v_in_k")),
        k_type=word("k_type"),
        v_type=word("v_type"),
        variation=Variation(
            softcap=optional("softcap") or None,
            alibi=flag(word("alibi")),
            mask=word("mask"),
            lengths=word("lengths"),
            batch_invariant=flag(word("batch_invariant")),
        ),
    )
    return Workload(row["name"], row.get("group") or "", shape)


def read(path: Path) -> list[Workload]:
    """From a plain CSV, or from the JSON of `bench`."""
    text = path.read_text(encoding="utf-8-sig")
    if text.lstrip().startswith("["):
        return [from_json(record) for record in json.loads(text)]
    rows = csv.DictReader(text.splitlines(), restval="")
    rows.fieldnames = [name.strip().lower().replace(" ", "_") for name in rows.fieldnames or []]
    return [from_csv(row) for row in rows]
