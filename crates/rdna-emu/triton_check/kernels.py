"""Plain Triton kernels: a matrix product and flash attention, on contiguous tensors."""

import triton
import triton.language as tl


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    rows: int,
    columns: int,
    depth: int,
    TILE: tl.constexpr,
) -> None:
    """c = a @ b in f32, with masks on every edge."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, depth, 32):
        inner = first + tl.arange(0, 32)
        across, down = inner[None, :], inner[:, None]
        left = tl.load(a + row * depth + across, (row < rows) & (across < depth), 0.0)
        right = tl.load(b + down * columns + column, (down < depth) & (column < columns), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + row * columns + column, total, (row < rows) & (column < columns))


@triton.jit
def attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    keys: int,
    scale_log2: float,
    HEAD: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    """One head of softmax(q k^T) v in base 2. The lengths are multiples of the tiles."""
    query = tl.program_id(0) * QUERY_TILE + tl.arange(0, QUERY_TILE)
    dimension = tl.arange(0, HEAD)
    queries = tl.load(q + query[:, None] * HEAD + dimension[None, :])
    maximum = tl.full((QUERY_TILE,), float("-inf"), tl.float32)
    total = tl.zeros((QUERY_TILE,), tl.float32)
    output = tl.zeros((QUERY_TILE, HEAD), tl.float32)
    for first in range(0, keys, KEY_TILE):
        key = first + tl.arange(0, KEY_TILE)
        transposed_keys = tl.load(k + key[None, :] * HEAD + dimension[:, None])
        scores = tl.dot(queries, transposed_keys)
        if CAUSAL:
            scores = tl.where(key[None, :] <= query[:, None], scores, float("-inf"))
        next_maximum = tl.maximum(maximum, tl.max(scores, 1) * scale_log2)
        # Scaling here fuses with the subtraction, which gives Triton its best count.
        weights = tl.exp2(scores * scale_log2 - next_maximum[:, None])
        rescale = tl.exp2(maximum - next_maximum)
        maximum = next_maximum
        total = total * rescale + tl.sum(weights, 1)
        values = tl.load(v + key[:, None] * HEAD + dimension[None, :])
        output = tl.dot(weights.to(values.dtype), values, output * rescale[:, None])
    result = (output / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + query[:, None] * HEAD + dimension[None, :], result)
