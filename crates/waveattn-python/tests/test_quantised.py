import pytest
import torch
from support import EPS, check_kernels, exact, reference

import waveattn

pytestmark = pytest.mark.usefixtures("poisoned")

BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}
# The most that storing a value moves it, as a share of its row's largest.
STEP = {"fp8": 1 / 16, "q8_0": 1 / 200, "q4_0": 1 / 7.9}


def poisoned_cache(kind, rows, device):
    width = 64 if kind == "fp8" else 2 * BLOCK_BYTES[kind]
    cache = torch.full((*rows, width), 0xFF, dtype=torch.uint8, device=device)
    return cache.view(torch.float8_e4m3fn) if kind == "fp8" else cache


def values_of(kind, cache):
    if kind == "fp8":
        return cache.cpu().double()
    blocks = cache.cpu().unflatten(-1, (-1, BLOCK_BYTES[kind]))
    d, codes = blocks[..., :2].contiguous().view(torch.float16).double(), blocks[..., 2:]
    nibbles = torch.cat((codes & 15, codes >> 4), -1).double() - 8
    return (d * (codes.view(torch.int8) if kind == "q8_0" else nibbles)).flatten(-2)


def check_stored(kind, stored, given):
    assert ((stored - exact(given)).abs() <= STEP[kind] * exact(given).abs().amax(-1, True)).all()


def check_attention(out, q, k, v, **options):
    expected, magnitudes, _ = reference(q, k, v, **options)
    half = torch.float16 if q.dtype is torch.float32 else q.dtype
    assert (out.dtype, out.shape) == (q.dtype, expected.shape)
    assert ((exact(out) - expected).abs() <= 4 * EPS[half] * magnitudes + 1e-6).all()
    check_kernels([waveattn.last_kernel()], q.device.type, half)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kinds", [("fp8", "q4_0"), ("q4_0", "q8_0"), ("q8_0", "fp8")])
def test_a_cache_is_written_and_read(device, random, kinds, compiled):
    q, new = random(2, 5, 4, 64), random(2, 2, 20, 2, 64)
    caches = [poisoned_cache(kind, (2, 32, 2), device) for kind in kinds]
    counts, lengths = torch.tensor([[20, 9], [0, 0]], dtype=torch.int32, device=device)
    scale, types = torch.tensor([0.02, 0.3], device=device), {}
    for side, kind in zip("kv", kinds, strict=True):
        types.update({f"{side}_scale": scale} if kind == "fp8" else {f"{side}_type": kind})

    def step(q, new_lens):
        waveattn.append(*new, *caches, counts=counts, new_lens=new_lens, **types)
        return waveattn.attention(q, *caches, kv_lens=new_lens, causal=True, **types)

    torch.compiler.reset()
    run = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    out = run(q, lengths := lengths.clone())
    assert lengths.tolist() == [20, 9]
    stored = []
    for kind, cache, given in zip(kinds, caches, new, strict=True):
        stored.append(values_of(kind, cache) * (exact(scale)[:, None] if kind == "fp8" else 1))
        check_stored(kind, stored[-1][0, :20], given[0])
        assert stored[-1][1, 9:].isnan().all()
    check_attention(out, q, *(x.nan_to_num() for x in stored), kv_lens=lengths, causal=True)


@pytest.mark.parametrize("kind", list(STEP))
def test_flash_attention_takes_a_quantised_cache(device, random, kind):
    q, new = random(3, 7, 4, 64), random(2, 3, 7, 2, 64)
    caches = [poisoned_cache(kind, (3, 16, 2), device) for _ in "kv"]
    out = waveattn.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=0, causal=True)
    stored = [values_of(kind, cache)[:, :7] for cache in caches]
    check_stored(kind, torch.stack(stored), new)
    check_attention(out, q, *stored, causal=True)


def test_a_full_cache_is_not_overrun(device, random):
    new, memory = random(2, 2, 3, 2, 64), random(2, 2, 6, 2, 64)
    expected = memory.clone()
    expected[:, 0, 1:4], expected[:, 1, 3] = new[:, 0], new[:, 1, 0]
    lengths, overflow = torch.tensor([[1, 3], [0, 0]], dtype=torch.int32, device=device)
    waveattn.append(*new, *memory[:, :, :4], advance=lengths, overflow=overflow)
    assert (lengths.tolist(), overflow.tolist()) == ([4, 4], [0, 2])
    before = waveattn.dropped_tokens()
    if device == "cpu":
        with pytest.raises(ValueError, match="sequence 0"):
            waveattn.append(*new, *memory[:, :, :4], cache_lens=lengths)
    else:
        waveattn.append(*new, *memory[:, :, :4], cache_lens=lengths)
    assert waveattn.dropped_tokens() - before == (0 if device == "cpu" else 6)
    assert torch.equal(memory, expected)


BYTES = torch.zeros(1, 4, 2, 34, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"k": BYTES}, TypeError, "k is u8"),
        ({"k": BYTES, "k_type": "q5_0"}, ValueError, "k_type is 'q5_0'"),
        ({"k": BYTES, "k_type": "q4_0"}, ValueError, r"k has shape \[1, 4, 2, 34\]"),
        ({"v_type": "q8_0"}, TypeError, "v_type is 'q8_0', but v is float32"),
        ({"k_scale": torch.ones(())}, ValueError, "k_scale is given"),
    ],
)
def test_a_bad_type_is_named(changes, kind, message):
    with pytest.raises(kind, match=message):
        waveattn.attention(**{**dict.fromkeys("qkv", torch.ones(1, 4, 2, 32)), **changes})


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"k_cache": BYTES}, TypeError, "k_cache is u8"),
        ({"rotary_cos": torch.ones(4, 4)}, ValueError, "rotary_sin is None"),
        ({"new_lens": torch.zeros(1, dtype=torch.int64)}, TypeError, "new_lens is int64"),
        (dict.fromkeys(["advance", "cache_lens"], torch.zeros(1).int()), ValueError, "advance is"),
        ({"v": torch.ones(1, 4, 2, 32, device="meta")}, ValueError, "v is on meta"),
    ],
)
def test_a_bad_append_is_named(changes, kind, message):
    tensors = dict(zip(["k", "v", "k_cache", "v_cache"], torch.ones(4, 1, 4, 2, 32), strict=True))
    with pytest.raises(kind, match=message):
        waveattn.append(**{**tensors, **changes})
