"""The engine cache saves builds, and can never change an answer."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from blade_opt.pipeline import caching
from blade_opt.saving.backends import onnxruntime
from blade_opt.saving.cache import Store, default_folder
from tests.saving.support import batches, mlp
from tests.support import check, optimize, report


@pytest.fixture
def builds(monkeypatch):
    """The stretches that were placed without the cache."""
    placed, place = [], caching.place
    monkeypatch.setattr(caching, "place", lambda *given: placed.append(1) or place(*given))
    return placed


def entries():
    return sorted(default_folder().rglob("*.entry"))


def test_a_second_optimize_builds_nothing(builds, device, randn):
    module = mlp()
    first = optimize(module, batches(device), device)
    second = optimize(module, batches(device), device)
    assert len(builds) == 1
    assert report(second)["clusters"] == report(first)["clusters"]
    check(second, module, randn(4, 8))


def test_timings_and_lowered_precision_are_remembered(builds):
    module, samples = mlp(), batches()
    first, second = (optimize(module, samples, backend="auto", precision="fp16") for _ in range(2))
    assert len(builds) == 1
    assert report(second)["placements"] == report(first)["placements"] != []
    assert set(report(second)["notes"]) > set(report(first)["notes"])


def test_the_key_covers_weights_graph_shapes_options_and_versions(builds, monkeypatch):
    module = mlp()

    def is_built(samples=None, **options):
        before, fast = len(builds), optimize(module, samples or batches(), **options)
        check(fast, module, torch.randn(4, 8))
        return len(builds) > before

    assert is_built() and not is_built(on_miss="raise")
    module.a.bias.data[0] += 1
    assert is_built()
    module.body = lambda self, x: self.b(self.a(x).tanh())
    assert is_built()
    assert is_built([torch.randn(size, 8) for size in (2, 7)])
    assert is_built(torch_executed_ops=["aten::tanh"])
    monkeypatch.setattr("blade_opt.pipeline.entries.version_of", lambda name: "99")
    assert is_built() and not is_built()


def test_a_damaged_entry_is_built_again(builds):
    module = mlp()
    optimize(module, batches())
    [entry] = entries()
    entry.write_bytes(entry.read_bytes()[:-100])
    fast = optimize(module, batches())
    check(fast, module, torch.randn(4, 8))
    assert any("built again" in note for note in report(fast)["notes"])
    optimize(module, batches())
    assert len(builds) == 2


def test_a_hit_is_checked_against_torch(builds, monkeypatch):
    module = mlp()
    optimize(module, batches())
    monkeypatch.setattr(onnxruntime, "restore", lambda saved, device: lambda x: [x])
    fast = optimize(module, batches())
    assert len(builds) == 2
    assert any("on these samples" in note for note in report(fast)["notes"])
    check(fast, module, torch.randn(4, 8))


def test_entries_are_private_and_others_are_not_trusted(builds):
    module = mlp()
    optimize(module, batches())
    [entry] = entries()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (entry, entry.parent)] == [0o600, 0o700]
    entry.chmod(0o666)
    optimize(module, batches())
    assert len(builds) == 2


def test_a_folder_that_cannot_be_written_only_costs_a_note(tmp_path):
    module = mlp()
    (tmp_path / "file").touch()
    fast = optimize(module, batches(), cache_dir=tmp_path / "file")
    check(fast, module, torch.randn(4, 8))
    assert any("not written" in note for note in report(fast)["notes"])


@pytest.mark.parametrize(("limit", "most"), [(250, 9), (999, 2)])
def test_the_least_recently_used_entry_goes_first(limit, most, tmp_path, monkeypatch):
    monkeypatch.setattr("blade_opt.saving.cache._MAX_ENTRIES", most)
    store = Store(tmp_path, limit)
    (tmp_path / "notes.txt").write_bytes(bytes(500))
    for age, key in enumerate("abc"):
        if key == "c":
            store.open("a").close()
        with store.writing(key) as file:
            file.write(bytes(100))
        os.utime(tmp_path / f"{key}.entry", (age, age))
    assert {path.name for path in tmp_path.iterdir()} == {"a.entry", "c.entry", "notes.txt"}


def test_writers_and_readers_never_meet_half_an_entry(tmp_path):
    def use(number):
        store = Store(tmp_path, limit=150_000)
        with store.writing(str(number % 3)) as file:
            file.write(bytes([number]) * 100_000)
        if file := store.open(str((number + 1) % 3)):
            with file:
                data = file.read()
            assert data == data[:1] * 100_000

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(40)))
