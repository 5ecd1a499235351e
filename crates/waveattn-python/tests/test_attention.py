import typing
from pathlib import Path

import pytest
import torch
from support import check

import waveattn
from waveattn import _append, _attention, _native

pytestmark = pytest.mark.usefixtures("poisoned")

SAMPLES = Path(__file__).parents[3] / "data/samples"
CASES = {
    "plain": lambda: {},
    "causal": lambda: {"causal": True},
    "band": lambda: {"query_offset": -3, "window_left": 7, "window_right": 2},
    "scores": lambda: {"scale": 0.3, "softcap": 2.0, "alibi_slopes": torch.rand(6)},
    "lengths": lambda: {"kv_lens": torch.tensor([90, 0], dtype=torch.int32), "causal": True},
    "long-lengths": lambda: {"kv_lens": torch.tensor([17, 64]), "sinks": torch.randn(6)},
    "boolean": lambda: {"mask": torch.rand(2, 1, 33, 90) > 0.4},
    "additive": lambda: {"mask": torch.randn(6, 1, 90)},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_each_feature_in_each_layout(device, random, case, layout):
    q, k, v = random(2, 33, 6, 64), random(2, 90, 2, 64), random(2, 90, 2, 40)
    options = {n: x.to(device) if torch.is_tensor(x) else x for n, x in CASES[case]().items()}
    turn = (lambda x: x.transpose(1, 2).contiguous()) if layout == "bhsd" else torch.clone
    out, lse = waveattn.attention(*map(turn, (q, k, v)), layout=layout, return_lse=True, **options)
    assert out.is_contiguous()
    check(turn(out), q, k, v, lse, **options)


@pytest.mark.parametrize("compiled", [False, True])
def test_structured_masks_equal_the_dense_one(device, random, compiled):
    q, k, v = random(2, 33, 6, 64), random(2, 90, 2, 64), random(2, 90, 2, 64)
    blocks, tail = (torch.rand(s, device=device) > 0.3 for s in [(2, 6, 5, 6), (2, 33, 33)])
    starts, lengths = torch.tensor([[9, 0], [33, 33]], device=device)
    i, j = torch.arange(33, device=device)[:, None], torch.arange(90, device=device)
    first = starts.view(2, 1, 1, 1)
    mask = blocks[:, :, i // 7, j // 16] & (j >= first)
    mask &= (j - first) // 40 == (i + 57 - first) // 40
    mask[..., 57:] &= tail[:, None]

    def call(q):
        masks = {"block_mask": blocks, "mask_block": (7, 16), "tail_mask": tail, "chunk": 40}
        return waveattn.attention(
            q, k, v, q_lens=lengths, kv_starts=starts, batch_invariant=True, **masks
        )

    run = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    check(run(q), q, k, v, mask=mask)


@pytest.mark.parametrize("name", ["smollm2-prompt", "smollm2-decode", "vit-image", "minilm-padded"])
def test_samples_from_real_models(device, name):
    safetensors = pytest.importorskip("safetensors.torch")
    case = safetensors.load_file(SAMPLES / f"{name}.safetensors", device)
    inputs = {key: x for key, x in case.items() if not key.startswith("expected")}
    out, lse = waveattn.attention(**inputs, causal="smollm2" in name, return_lse=True)
    check(out, lse=lse, causal="smollm2" in name, **inputs)


def test_packed_queries_on_pages(device, random):
    q, k, v = random(12, 4, 64), random(6, 16, 2, 64), random(6, 16, 2, 64)
    table = torch.tensor([[4, 1, -1], [0, 5, 2]], device=device)
    offsets, lengths = torch.tensor([0, 5, 12], device=device), [20, 41]
    out, lse = waveattn.attention(
        q,
        k,
        v,
        cu_seqlens_q=offsets,
        kv_lens=offsets.new_tensor(lengths),
        block_table=table,
        causal=True,
        splits=2,
        return_lse=True,
    )
    for b, rows in enumerate([slice(0, 5), slice(5, 12)]):
        own = [x[table[b]].flatten(0, 1)[None, : lengths[b]] for x in (k, v)]
        check(out[None, rows], q[None, rows], *own, lse[None, :, rows], causal=True)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_nothing_is_no_error(random, batch, queries, keys):
    q, kv = random(batch, queries, 2, 64), random(batch, keys, 2, 64)
    out, lse = waveattn.attention(q, kv, kv, return_lse=True)
    assert out.shape == q.shape and (out == 0).all()
    assert lse.shape == (batch, 2, queries) and (lse == -torch.inf).all()


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"k": torch.ones(1, 4, 2, 9)}, ValueError, r"k has shape \[1, 4, 2, 9\]"),
        ({"q": torch.ones(8), "layout": "bhsd"}, ValueError, "q has shape.*length before heads"),
        ({"v": torch.ones(1, 4, 2, 8).half()}, TypeError, "v is f16, but q is f32"),
        ({"q": torch.ones(1, 4, 2, 8).double()}, TypeError, "q is float64"),
        ({"q": None}, TypeError, "q is a NoneType"),
        ({"k": torch.ones(1, 4, 2, 8, device="meta")}, ValueError, "k is on meta"),
        ({"k": torch.ones(1, 4, 2, 8).to_sparse()}, NotImplementedError, "k is nested or sparse"),
        ({"kv_lens": [3]}, TypeError, "kv_lens is a list"),
        ({"kv_lens": torch.tensor([5])}, ValueError, r"kv_lens\[0\] is 5"),
        ({"kv_lens": torch.tensor([2**32 + 1])}, ValueError, r"kv_lens\[0\] is"),
        ({"mask": torch.ones(4, dtype=torch.int64)}, TypeError, "mask is int64"),
        ({"scale": torch.tensor(1.0)}, TypeError, "scale is a Tensor"),
        ({"window_left": -1}, ValueError, "window_left is -1"),
        ({"mask_block": (1, 2, 3)}, ValueError, r"mask_block is \(1, 2, 3\)"),
        ({"dropout": None}, TypeError, "no option named dropout"),
        ({"layout": "sbhd"}, ValueError, "layout is 'sbhd'"),
    ],
)
def test_bad_input_is_named(changes, kind, message):
    with pytest.raises(kind, match=message):
        waveattn.attention(**{**dict.fromkeys("qkv", torch.ones(1, 4, 2, 8)), **changes})


def test_every_argument_has_a_type_hint():
    assert set(typing.get_type_hints(_attention.Options)) == set(dict(_native.ARGUMENTS))
    assert set(typing.get_type_hints(_append.Options)) == set(dict(_native.APPEND_ARGUMENTS))
