import pytest
import torch
from support import EPS, check, exact

from waveattn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.fixture
def integers(device):
    return lambda *values: torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("slopes", [(4,), (2, 4)])
def test_dense(device, random, slopes):
    q, k, v = random(2, 30, 4, 64), random(2, 20, 2, 64), random(2, 20, 2, 64)
    check(flash_attn_func(q, k, v), q, k, v)
    slopes = torch.rand(slopes, device=device)
    out, lse, _ = flash_attn_func(q, k, v, 0.0, 0.2, True, (6, -1), 3.0, slopes, True, True)
    options = {"scale": 0.2, "causal": True, "window_left": 6, "softcap": 3.0}
    check(out, q, k, v, lse, alibi_slopes=slopes, **options)


@pytest.mark.parametrize("paged", [False, True])
def test_varlen(random, integers, paged):
    q, k, v = random(10, 4, 64), random(48, 2, 64), random(48, 2, 64)
    stored = [x.view(3, 16, 2, 64).flip(0) if paged else x for x in (k, v)]
    table = integers([2, 0], [1, 0]) if paged else None
    offsets = integers(0, 3, 10), integers(0, 16, 41)
    out = flash_attn_varlen_func(q, *stored, *offsets, 7, 25, window_size=(9, 1), block_table=table)
    for rows, keys in [(slice(0, 3), slice(0, 16)), (slice(3, 10), slice(16, 41))]:
        own = q[None, rows], k[None, keys], v[None, keys]
        check(out[None, rows], *own, window_left=9, window_right=1)


@pytest.mark.parametrize("slopes", [(4,), (2, 4)])
@pytest.mark.parametrize("storage", ["rows", "chosen", "paged", "padded", "chosen-padded"])
def test_a_cache_is_appended_to_and_read(device, random, integers, storage, slopes):
    q, new, lengths = random(2, 3, 4, 64), random(2, 2, 3, 2, 64), [7, 20]
    caches, rows, arguments = random(2, 3, 32, 2, 64), [0, 1], {}
    options = {"causal": True, "alibi_slopes": torch.rand(slopes, device=device)}
    if "chosen" in storage:
        rows, arguments["cache_batch_idx"] = [2, 0], integers(2, 0)
    if "padded" in storage:
        arguments["cache_leftpad"] = integers(5, 0)
    for row, length in zip(rows, lengths, strict=True):
        caches[:, row, length:] = torch.nan
    expected, stored = caches.clone(), caches
    for b, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        expected[:, row, length : length + 3] = new[:, b]
    if storage == "paged":
        stored, arguments["block_table"] = (
            caches.view(2, 12, 8, 2, 64),
            integers(*range(8)).view(2, 4),
        )

    arguments.update(options, cache_seqlens=integers(*lengths), num_splits=2)
    out, lse = flash_attn_with_kvcache(q, *stored, *new, return_softmax_lse=True, **arguments)
    torch.testing.assert_close(caches, expected, atol=0, rtol=0, equal_nan=True)
    if "padded" in storage:
        options["mask"] = torch.arange(32) >= torch.tensor([5, 0]).view(2, 1, 1, 1)
    check(out, q, *expected[:, rows].nan_to_num(), lse, kv_lens=integers(10, 23), **options)


def test_a_cache_is_read_whole_or_to_a_length(random, integers):
    q, (k, v) = random(2, 1, 4, 64), random(2, 2, 32, 2, 64)
    check(flash_attn_with_kvcache(q, k, v), q, k, v)
    check(flash_attn_with_kvcache(q, k, v, cache_seqlens=9), q, k[:, :9], v[:, :9])
    check(flash_attn_with_kvcache(q, k, v, cache_batch_idx=integers(1, 0)), q, k.flip(0), v.flip(0))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_rotary(device, dtype, random, interleaved, causal):
    q, (k, v), caches = random(1, 3, 2, 64), random(2, 1, 3, 2, 64), random(2, 1, 16, 2, 64)
    angles = torch.rand(16, 24) * 6
    cos, sin = angles.cos().to(device, dtype), angles.sin().to(device, dtype)

    def turned(x, positions):
        first = torch.arange(24) * (2 if interleaved else 1)
        second, x = first + (1 if interleaved else 24), exact(x).clone()
        by = torch.complex(exact(cos), exact(sin))[positions, None]
        product = torch.complex(x[..., first], x[..., second]) * by
        x[..., first], x[..., second] = product.real, product.imag
        return x.to(device, dtype)

    options = {"causal": causal, "rotary_interleaved": interleaved}
    out = flash_attn_with_kvcache(q, *caches, k, v, cos, sin, 5, **options)
    torch.testing.assert_close(caches[0, :, 5:8], turned(k, [5, 6, 7]), atol=1e-6, rtol=EPS[dtype])
    check(out, turned(q, [5, 6, 7] if causal else [5] * 3), *caches[:, :, :8], causal=causal)


NEW = {"k": torch.ones(2, 1, 2, 8), "v": torch.ones(2, 1, 2, 8), "cache_seqlens": 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({**NEW, "cache_seqlens": 4}, "cache_seqlens is 4, but must be from 0 to 3"),
        ({**NEW, "cache_seqlens": torch.tensor([0, -1])}, "cache_seqlens is -1"),
        ({**NEW, "cache_seqlens": None}, "cache_seqlens does not say"),
        ({**NEW, "v": torch.ones(2, 1, 1, 8)}, r"v has shape \[2, 1, 1, 8\]"),
        ({**NEW, "cache_batch_idx": torch.tensor([0, -1])}, r"block_table\[1\]\[0\] is -1"),
        ({**NEW, "rotary_cos": torch.ones(2, 4), "rotary_sin": torch.ones(2, 4)}, "position"),
        ({"rotary_cos": torch.ones(4, 4)}, "k is None"),
        ({"block_table": torch.ones(2, 1), "cache_leftpad": torch.ones(2)}, "cannot be combined"),
        ({"window_size": (1,)}, "window_size is"),
    ],
)
def test_a_bad_call_is_named_and_leaves_the_cache(arguments, message):
    caches = torch.zeros(2, 2, 4, 2, 8)
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(torch.ones(2, 1, 2, 8), *caches, **arguments)
    assert not caches.any()


def test_what_cannot_be_honoured_is_an_error():
    x, offsets = torch.ones(1, 4, 2, 8), torch.tensor([0, 1, 4])
    with pytest.raises(NotImplementedError, match="dropout_p is 0.1"):
        flash_attn_func(x, x, x, 0.1)
    with pytest.raises(ValueError, match=r"alibi_slopes has shape \[3, 2\]"):
        flash_attn_varlen_func(*[x[0]] * 3, offsets, offsets, 3, 3, alibi_slopes=torch.ones(3, 2))
