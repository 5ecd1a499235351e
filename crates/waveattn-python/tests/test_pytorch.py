"""How calls fit in with PyTorch's memory, streams, threads, compilers and graphs."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import check, check_kernels
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import waveattn
from waveattn import _launch


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


def test_inputs_are_not_copied(device, dtype, random):
    q, k, v = random(2, 40, 3, 4, 64).transpose(1, 3).unbind(2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = waveattn.scaled_dot_product_attention(q, k, v, is_causal=True)
    names = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert names and all("empty" in name for name in names), names
    check(*(x.transpose(1, 2) for x in (out, q, k, v)), causal=True)


def test_plans_are_reused_and_bounded():
    q, kv = torch.ones(1, 1, 1, 8), torch.ones(1, _launch.MOST_PLANS + 10, 1, 8)
    for keys in range(kv.shape[1]):
        waveattn.attention(q, kv[:, :keys], kv[:, :keys])
    before = _launch._prepare.cache_info()
    waveattn.attention(q.clone(), kv[:, 1:], kv[:, 1:])
    after = _launch._prepare.cache_info()
    assert (after.currsize, after.hits) == (_launch.MOST_PLANS, before.hits + 1)


def test_a_rocm_build_names_radeons(monkeypatch):
    for hip, name in [("7.2", "hip:1"), (None, "cuda:1")]:
        monkeypatch.setattr(torch.version, "hip", hip)
        assert _launch.device_name(torch.device("cuda", 1)) == name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    q, k, v = torch.randn(3, 1, 20, 2, 64, device=device)
    mask = torch.randn(20, 20, device=device).bfloat16()
    with torch.autocast(device, dtype):
        out = waveattn.attention(q, k.to(dtype), v, mask=mask)
    check(out, q.to(dtype), k.to(dtype), v.to(dtype), mask=mask)


def test_threads_call_at_once(random):
    def one(inputs):
        check(waveattn.attention(*inputs, splits=2), *inputs)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(one, [random(3, 1, 100 + n % 3, 2, 64) for n in range(16)]))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_threads_of_its_own():
    x = torch.randn(1, 512, 4, 64)
    expected = waveattn.attention(x, x, x).numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(int((waveattn.attention(x, x, x).numpy() != expected).any())),
        daemon=True,
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_the_cpu_takes_pytorchs_thread_count():
    script = """if True:
        import os, torch, waveattn
        torch.set_num_threads(5)
        x, attention = torch.ones(1, 1, 1, 8), waveattn.attention
        before = len(os.listdir("/proc/self/task"))
        attention(x, x, x)
        assert len(os.listdir("/proc/self/task")) == before + 5
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("heads_first", [False, True])
def test_the_operator_keeps_pytorchs_rules(device, random, heads_first):
    q, k, v = random(2, 4, 4, 64).transpose(1, 2), random(2, 4, 4, 64), random(2, 4, 4, 32)
    options = {"kv_lens": torch.tensor([4, 2], dtype=torch.int32, device=device), "window_left": 1}
    waveattn.attention(q, k, v)
    torch.library.opcheck(torch.ops.waveattn.attention, (q, k, v, heads_first, True), options)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tracer", ["fx", "jit"])
def test_tracers_see_the_call(random, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this release has no torch.jit.trace")

    def attend(q, k, v):
        return waveattn.attention(q, k, v, causal=True)

    examples, inputs = random(3, 1, 9, 2, 64).unbind(), random(3, 1, 9, 2, 64).unbind()
    traced = make_fx(attend)(*examples) if tracer == "fx" else torch.jit.trace(attend, examples)
    check(traced(*inputs), *inputs, causal=True)


def test_it_compiles_whole_for_any_length(device, dtype, random, kernels, fresh_compiler):
    def layers(q, k, v, lengths):
        a = waveattn.attention(q, k, v, kv_lens=lengths, query_offset=q.shape[1] // 2, causal=True)
        b = waveattn.flash_attn_func(a, k, v, window_size=(3, 3))
        c = (x.transpose(1, 2) for x in (b, k, v))
        return waveattn.scaled_dot_product_attention(*c, is_causal=True, enable_gqa=True)

    compiled = torch.compile(layers, fullgraph=True, dynamic=True)
    for length, stance in [(20, "default"), (37, "fail_on_recompile")]:
        inputs = [random(3, length, heads, 64) for heads in (4, 2, 2)]
        inputs.append(torch.tensor([length, 5, 9], device=device))
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*inputs), layers(*inputs))
    assert len(kernels) == 12
    check_kernels(kernels, device, dtype)


def test_a_cache_step_compiles_whole(device, random, fresh_compiler):
    q, new, caches = random(2, 1, 4, 64), random(2, 2, 1, 2, 64), random(2, 2, 16, 2, 64)
    step, lengths = waveattn.flash_attn_with_kvcache, torch.tensor([3, 9], device=device)
    compiled, own = torch.compile(step, fullgraph=True, backend="aot_eager"), caches.clone()
    out = compiled(q, *own, *new, cache_seqlens=lengths)
    assert torch.equal(out, step(q, *caches, *new, cache_seqlens=lengths))
    assert torch.equal(own, caches)


@pytest.mark.parametrize(("row", "length"), [(-1, 0), (0, -1)])
def test_a_negative_index_that_the_host_cannot_read_writes_nowhere(row, length, fresh_compiler):
    x, caches = torch.ones(1, 1, 2, 8), torch.zeros(2, 1, 4, 2, 8)
    step = torch.compile(waveattn.flash_attn_with_kvcache, fullgraph=True, backend="eager")
    rows = {"cache_batch_idx": torch.tensor([row])} if row else {}
    with pytest.raises(ValueError, match=r"(block_table\[0\]|cache_lens)\[0\] is -1"):
        step(x, *caches, x, x, cache_seqlens=torch.tensor([length]), **rows)
    assert not caches.any()


def test_the_first_use_may_be_inside_compiled_code():
    script = """if True:
        import torch, waveattn
        attend = lambda x: waveattn.scaled_dot_product_attention(x, x, x)
        torch.compile(attend, fullgraph=True, backend="aot_eager")(torch.randn(1, 2, 9, 8))
        assert waveattn.last_kernel()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_override_compiles_whole(device, dtype, random, kernels, fresh_compiler):
    def attend(x, dropout=0.0):
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout)

    compiled, x = torch.compile(attend, fullgraph=True, backend="aot_eager"), random(1, 2, 9, 64)
    compiled(x)
    assert not kernels
    with waveattn.override_sdpa():
        compiled(x)
        kernels.clear()
        out = compiled(x)
        assert len(kernels) == 1
        with pytest.warns(UserWarning, match="float64"):
            compiled(x.double())
        with pytest.warns(UserWarning, match="dropout_p is not 0"):
            compiled(x, 0.5)
    check(*(y.transpose(1, 2) for y in (out, x, x, x)))


def test_work_goes_on_the_current_stream(gpu):
    q, k, v = torch.randn(3, 1, 300, 4, 64, device=gpu).half()
    late, stream = torch.full_like(q, torch.nan), torch.cuda.Stream()
    waveattn.attention(late, k, v)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        out = waveattn.attention(late.copy_(q), k, v)
    assert not stream.query()
    stream.synchronize()
    check(out, q, k, v)


def test_a_graph_replays_as_lengths_grow(gpu):
    q = torch.randn(2, 1, 8, 96, device=gpu).bfloat16()
    caches, new = (torch.randn(2, 2, n, 2, 96, device=gpu).bfloat16() for n in (5000, 1))
    lengths, graph = torch.tensor([10, 4000], device=gpu), torch.cuda.CUDAGraph()
    # No call comes first, so the kernel is loaded during the capture.
    with torch.cuda.graph(graph):
        out = waveattn.flash_attn_with_kvcache(
            q, *caches, *new, cache_seqlens=lengths, num_splits=4
        )
    _launch._prepare.cache_clear()
    for _ in range(3):
        for tensor in (q, new):
            tensor.normal_()
        out.fill_(torch.nan)
        graph.replay()
        assert torch.equal(caches[:, 1, lengths[1]], new[:, 1, 0])
        check(out, q, *caches, kv_lens=lengths + 1)
        lengths += 300


def test_memory_is_pytorchs(gpu):
    x = torch.randn(1, 4096, 8, 128, device=gpu).half()
    waveattn.attention(x, x, x, splits=4)
    torch.cuda.reset_peak_memory_stats()
    before, free = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]
    out = waveattn.attention(x, x, x, splits=4)
    assert torch.cuda.max_memory_allocated() - before > 4 * out.nbytes
    assert torch.cuda.memory_allocated() - before == out.nbytes
    assert torch.cuda.mem_get_info()[0] == free
    check_kernels([waveattn.last_kernel()], gpu, x.dtype)


def test_what_the_gpu_lacks_is_an_error_or_pytorchs(gpu):
    x = torch.randn(1, 2, 9, 64, device=gpu)
    with pytest.raises(NotImplementedError, match="does not support f32"):
        waveattn.attention(x, x, x)
    with pytest.raises(ValueError, match="kv_lens is on cpu"):
        waveattn.attention(*[x.half()] * 3, kv_lens=torch.tensor([1]))
    with pytest.warns(UserWarning, match="does not support f32"), waveattn.override_sdpa():
        out = functional.scaled_dot_product_attention(x, x, x)
    assert torch.equal(out, functional.scaled_dot_product_attention(x, x, x))
