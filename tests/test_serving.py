"""Many threads and streams on one module, and CUDA graphs."""

import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

import blade_opt
from blade_opt.backends.base import BackendUnavailableError
from blade_opt.backends.tensorrt import backend as tensorrt_backend
from blade_opt.backends.tensorrt.library import INSTALL_HINT
from blade_opt.compare import relative_error
from blade_opt.ir.blank_inputs import runs_on_zeros
from blade_opt.ir.program import call_target
from blade_opt.pipeline import bounds
from blade_opt.runtime.cuda_graphs import MAX_CONTEXTS
from tests.support import Net, assert_close, check, engine_calls, optimize, report

GPU_BACKENDS = ["tensorrt", "fused", "inductor"]


def two_engines():
    return Net(lambda m, x: m.b(m.a(x).lgamma().clamp(-3, 3)) + x, width=64)


def hammer(fast, cases, calls, threads=8):
    """The largest error over `calls` calls, each thread on a stream of its own."""

    def work(seed):
        rng, worst = random.Random(seed), 0.0
        with torch.cuda.stream(streams[seed]):
            for _ in range(calls // threads // 5):
                kept = [(fast(x), wanted) for x, wanted in rng.choices(cases, k=5)]
                worst = max(worst, *(relative_error(*pair) for pair in kept))
        return worst

    on_gpu = cases[0][0].is_cuda
    streams = [torch.cuda.Stream() if on_gpu else None for _ in range(threads)]
    if on_gpu:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(threads) as pool:
        return max(pool.map(work, range(threads)))


def test_threads_share_a_module():
    module = two_engines()
    fast = optimize(module, [torch.randn(n, 64) for n in (1, 20)], torch_executed_ops=["lgamma"])
    cases = [(x, module(x).detach()) for x in (torch.randn(n, 64) for n in range(1, 21))]
    assert hammer(fast, cases, 400) < 1e-2
    assert engine_calls(fast) == 800


@pytest.mark.gpu
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_ten_thousand_calls_on_eight_streams(backend):
    module = Net(lambda m, x: m.b(m.a(x).tanh()) + x, width=64)
    inputs = [torch.randn(n, 64, device="cuda") for n in range(1, 41)]
    options = {"backend": backend, "torch_executed_ops": ["tanh"]}
    fast = optimize(module, [inputs[0], inputs[-1]], "cuda", **options)
    blade_opt.warmup(fast, inputs[::4])
    cases = [(x, module(x).detach()) for x in inputs]

    def held():
        gc.collect()
        return torch.cuda.memory_allocated(), psutil.Process().memory_info().rss

    hammer(fast, cases, 2000)
    torch._C._cuda_clearCublasWorkspaces()  # one per stream, and each round has new streams
    before, calls = held(), engine_calls(fast)
    assert hammer(fast, cases, 10_000) < 1e-4
    torch._C._cuda_clearCublasWorkspaces()
    assert engine_calls(fast) - calls == 20_000 and report(fast)["fallback_calls"] == 0
    assert held()[0] <= before[0] and held()[1] <= before[1] + (32 << 20)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorrt", "fused"])
def test_twenty_rounds_give_the_memory_back(backend):
    module, x = nn.Linear(4096, 4096).eval(), torch.randn(4, 4096, device="cuda")
    used = []
    for _ in range(20):
        check(optimize(module, x, "cuda", backend=backend), module, x)
        gc.collect()
        torch.cuda.empty_cache()
        used.append((torch.cuda.memory_reserved(), psutil.Process().memory_info().rss))
    assert used[-1][0] <= used[2][0] and used[-1][1] <= used[2][1] + (128 << 20)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_repeated_shapes_replay_and_outputs_are_kept(backend):
    module = two_engines()
    samples = [torch.randn(n, 64, device="cuda") for n in (1, 30)]
    fast = optimize(module, samples, "cuda", backend=backend, torch_executed_ops=["lgamma"])
    graphs = fast._blade_session.graphs
    assert graphs.size == 2
    inputs = [torch.randn(n, 64, device="cuda") for n in (1, 30, 7, 9) * 4]
    with graphs.warming() if threading.active_count() > 1 else torch.no_grad():
        kept = [fast(x) for x in inputs]
    assert_close(kept, [module(x).detach() for x in inputs], 1e-2)
    assert graphs.size == 4 and engine_calls(fast) == 2 * len(inputs)


@pytest.mark.gpu
def test_graphs_own_their_cublas_workspace():
    """Products this large use it, and `torch.compile` frees every stream's."""
    module = Net(lambda m, x: m.b(nn.functional.gelu(m.a(x))), 3072).half()
    x = torch.randn(8192, 3072, device="cuda").half()
    pair = [optimize(module, x, "cuda", backend="fused") for _ in range(2)]
    streams = {fast._blade_session.graphs._side.stream.cuda_stream for fast in pair}
    assert len(streams) == 2

    def reserved_for_those_streams():
        torch.cuda.empty_cache()
        segments = torch.cuda.memory_snapshot()
        return sum(each["total_size"] for each in segments if each["stream"] in streams)

    before = reserved_for_those_streams()
    torch._C._cuda_clearCublasWorkspaces()
    assert reserved_for_those_streams() == before > 0
    for fast in pair:
        check(fast, module, x)


def last_token(m, mask):
    return m.a(m.b.weight.index_select(0, mask.sum(1) - 1))


def test_warming_up_never_runs_on_values_that_an_op_rejects(device):
    module, mask = Net(last_token), torch.ones(2, 5, dtype=torch.int64, device=device)
    fast = optimize(module, mask, device, torch_executed_ops=["index_select"])
    blade_opt.warmup(fast)
    check(fast, module, mask)
    lookup = optimize(Net(lambda m, ids: m.a(m.b.weight[ids.view(-1)])), mask, device)
    graphs = [each._blade_session.stretches[0].torch_layout.graph for each in (fast, lookup)]
    assert list(map(runs_on_zeros, graphs)) == [False, True]


@pytest.mark.gpu
def test_a_capture_that_fails_leaves_torch_working(monkeypatch):
    monkeypatch.setattr(bounds, "_noting_syncs", call_target)
    module, x = Net(lambda m, x: torch.linalg.inv(m.a(x) / 9 + x)), torch.eye(8, device="cuda")
    fast = optimize(module, x, "cuda", backend="fused")
    assert "without CUDA graphs" in report(fast)["notes"][0]
    check(fast, module, x + torch.rand_like(x) / 9)
    torch.cuda.empty_cache()
    check(optimize(module.a, x, "cuda"), module.a, x)


@pytest.mark.gpu
def test_a_call_inside_the_callers_own_graph():
    module, x = nn.Linear(64, 64).eval(), torch.randn(4, 64, device="cuda")
    fast, graph = optimize(module, x, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fast(x)
    x.normal_()
    graph.replay()
    assert_close(y, check(fast, module, x))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_the_modules_own_device(backend):
    module, x = nn.Linear(64, 64).eval().to("cuda:1"), torch.randn(4, 64, device="cuda:1")
    check(blade_opt.optimize(module, x, backend=backend), module, x)


@pytest.mark.gpu
def test_without_tensorrt_it_says_what_to_install(monkeypatch):
    def missing():
        raise BackendUnavailableError(INSTALL_HINT)

    monkeypatch.setattr(tensorrt_backend, "load_library", missing)
    module, x = nn.Linear(64, 64).eval(), torch.randn(4, 64, device="cuda")
    with pytest.warns(UserWarning, match="pip install"):
        fast = optimize(module, x, "cuda")
    check(fast, module, x, engines=None)
    assert report(fast)["fallbacks"][0]["kind"] == "no_backend"


@pytest.mark.gpu
def test_tensorrt_contexts_are_few_however_many_shapes_repeat():
    module = Net(lambda m, x: m.a(x).relu())
    fast = optimize(module, [torch.randn(n, 8, device="cuda") for n in (1, 40)], "cuda")
    [stretch] = fast._blade_session.stretches
    with fast._blade_session.graphs.warming():
        for rows in [*range(1, 24)] * 2:
            check(fast, module, torch.randn(rows, 8, device="cuda"))
    assert fast._blade_session.graphs.size == len(stretch.hot) + MAX_CONTEXTS
    [engine] = stretch.layouts[0].engines
    assert len(engine._contexts) == 1  # the range's; each hot shape's went to its graph
