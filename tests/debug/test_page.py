"""report.html, in a real browser."""

import shutil

import pytest
import torch
from torch import nn

import blade_opt
from blade_opt.debug.folding import MAX_BOXES
from blade_opt.debug.report import Report
from blade_opt.plan import Cluster, Fallback, Origin, Plan, Reason, Step
from tests.debug.support import blocks, convert_tanh_as
from tests.support import Net, check, optimize

_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=_OFFLINE)


@pytest.fixture
def show(browser):
    page, requests = browser.new_page(offline=True), []
    page.on("request", lambda request: requests.append(request.url))

    def opened(folder):
        page.goto((folder / "report.html").as_uri())
        return page

    yield opened
    page.close()
    assert len(requests) == 1  # the page itself


def boxes(page):
    return page.locator(".view:visible .box")


def test_a_dump_shows_clusters_times_and_shapes(show, tmp_path):
    samples = [torch.randn(2, 3, 8), torch.randn(4, 9, 8)]
    fast = optimize(blocks(2), samples, torch_executed_ops=["gelu"], dump_dir=tmp_path)
    fast(torch.randn(7, 3, 8))
    blade_opt.report(fast).write(tmp_path)
    page = show(tmp_path)
    fills = boxes(page).evaluate_all("all => all.map(box => getComputedStyle(box).fill)")
    assert fills == fills[:2] * 2 and fills[0] != fills[1]
    assert page.locator(".view:visible .arrow").count() == 3
    assert "listed in torch_executed_ops" in page.inner_text("#fallbacks")
    assert "against Torch's" in page.inner_text(".card")
    assert page.locator(".card[open] .dot").count() == 2
    assert page.locator("#inputs .dot.outside").count() == 1
    assert "max: [7, 9, 8]" in page.inner_text("#inputs pre")
    page.click(".view:visible svg a")
    assert "aten::linear" in page.locator(".view:visible svg").text_content()
    page.click(".view:visible p a")
    assert boxes(page).count() == 4


def large_plan(layers, ops_per_cluster):
    """Each layer is a cluster, then an op in Torch."""
    plan = Plan(flows=[[]])
    [flow] = plan.flows
    for layer in range(layers):
        paths = [f"encoder.{layer}.part_{op // 10}" for op in range(ops_per_cluster)]
        origins = [Origin("model.py:1", (path,)) for path in paths]
        cluster = Cluster(
            f"tensorrt_{layer}", "tensorrt", ["aten::add"] * len(paths), origins, [], []
        )
        cluster.reads = [[op - 1] if op else [] for op in range(len(paths))]
        plan.clusters.append(cluster)
        plan.fallbacks.append(Fallback("aten::nonzero", Reason.DATA_DEPENDENT, origins[-1]))
        flow.append(Step(cluster.name, None, [len(flow) - 1] if flow else []))
        flow.append(Step("aten::nonzero", origins[-1], [len(flow) - 1]))
    return plan


@pytest.mark.parametrize(("layers", "ops"), [(1, 4999), (1000, 4)])
def test_5000_ops_fold_into_small_views(layers, ops, show, tmp_path):
    Report(large_plan(layers, ops)).write(tmp_path)
    page = show(tmp_path)
    sizes = page.eval_on_selector_all(
        ".view", "all => all.map(v => v.querySelectorAll('.box').length)"
    )
    assert max(sizes) <= MAX_BOXES
    assert page.locator(".view svg > g").count() == 5000  # each op is drawn once
    for _ in range(6):
        if page.locator(".view:visible svg a").count():
            page.click(".view:visible svg a")
    assert page.locator(".view:visible").count() == 1
    assert page.locator(".view:visible svg a").count() == 0 < boxes(page).count()


MARKUP = '</title></svg><script>window["hit"]=1</script><img src=x onerror=alert(1)>{{7*7}}&amp;'
PATH = "../../escaped"


def test_names_stay_text_and_steer_no_path(show, monkeypatch, tmp_path):
    convert_tanh_as(monkeypatch, lambda to, node, x: to.op.Sin(x))  # for a failed cluster's folder
    absolute = str(tmp_path / "absolute")
    module = Net(lambda m, given: m.parts[absolute](m.parts[MARKUP](given[MARKUP] + given[PATH])))
    module.parts = nn.ModuleDict({MARKUP: nn.Linear(8, 8), absolute: nn.Tanh()})

    def call(size):
        return {MARKUP: torch.randn(size, 8), PATH: torch.randn(size, 8)}

    folder, samples = tmp_path / "a" / "b" / "dump", [(call(2),), (call(4),)]
    fast = optimize(module, samples, dump_dir=folder)
    check(fast, module, call(3))
    check(fast, module, call(9), engines=False)
    blade_opt.report(fast).write(folder)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert all(path.is_relative_to(folder) or "cache" in path.parts for path in files)
    assert (folder / "failed" / "onnxruntime_0" / "reproduce.py") in files
    page = show(folder)
    assert page.locator("script, img").count() == 0 and page.evaluate("window.hit") is None
    assert f"args.0.{MARKUP}" in page.inner_text("#inputs")
    assert f"parts.{MARKUP}" in page.locator("#graph").text_content()
    check(blade_opt.optimize(module, samples, folder / "covering.yaml"), module, call(9))
